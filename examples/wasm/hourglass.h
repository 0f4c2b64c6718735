// What a module sees of its host, as docs/reference/wasm.md describes it, and a little JSON for the examples.

#pragma once

#include <stdbool.h>
#include <stdint.h>

#define IMPORT(name) __attribute__((import_module("hourglass"), import_name(#name)))
#define EXPORT(name) __attribute__((export_name(#name)))

// Each copies up to `room` bytes, and returns the whole length.
IMPORT(read) uint32_t hourglass_read(char *to, uint32_t room);
IMPORT(producer) uint32_t hourglass_producer(char *to, uint32_t room);
IMPORT(emit) void hourglass_emit(const char *item, uint32_t length);
IMPORT(fail) _Noreturn void hourglass_fail(const char *why, uint32_t length);

#define FAIL(why) hourglass_fail(why, sizeof(why) - 1)

// Numbers are held in thousandths, so that a running sum never drifts.
typedef int64_t Milli;

// Reads the config into `to`, which has room for `size` bytes, and cuts it at its first space. Returns the rest.
static inline const char *read_config(char *to, uint32_t size) {
    if (hourglass_read(to, size - 1) >= size) FAIL("the config is too long");
    while (*to && *to != ' ') to++;
    if (*to) *to++ = 0;
    return to;
}

// Reads a decimal below a billion, with no exponent, and moves `text` past it.
static inline bool parse_number(const char **text, Milli *number) {
    const char *at = *text;
    while (*at == ' ') at++;
    const bool is_negative = *at == '-';
    const char *first = at += is_negative;
    Milli value = 0;
    for (; *at >= '0' && *at <= '9' && at - first < 9; at++) value = value * 10 + (*at - '0') * 1000LL;
    if (at == first || (*at >= '0' && *at <= '9')) return false;
    at += *at == '.';
    for (Milli unit = 100; *at >= '0' && *at <= '9'; at++, unit /= 10) value += (*at - '0') * unit;
    *number = is_negative ? -value : value;
    *text = at;
    return *at != 'e' && *at != 'E';
}

// The number under the first key `field` of the current item, within its first 4 KiB.
static inline bool read_field(const char *field, Milli *number) {
    static char item[4096];
    const uint32_t length = hourglass_read(item, sizeof(item) - 1);
    item[length < sizeof(item) ? length : sizeof(item) - 1] = 0;
    for (const char *quote = item; *quote; quote++) {
        if (*quote != '"') continue;
        const char *at = quote + 1, *wanted = field;
        while (*wanted && *at == *wanted) at++, wanted++;
        if (*wanted || *at++ != '"') continue;
        while (*at == ' ') at++;
        if (*at++ == ':') return parse_number(&at, number);
    }
    return false;
}

// Emits {"FIELD":NUMBER}. The field is shorter than 64 bytes.
static inline void emit_field(const char *field, Milli number) {
    char item[96] = "{\"", digits[24];
    uint32_t length = 2, count = 0;
    while (*field) item[length++] = *field++;
    item[length++] = '"';
    item[length++] = ':';
    if (number < 0) item[length++] = '-';
    for (Milli left = number < 0 ? -number : number; left || count < 5; left /= 10) {
        if (count == 3) digits[count++] = '.';
        digits[count++] = (char)('0' + left % 10);
    }
    while (count) item[length++] = digits[--count];
    item[length++] = '}';
    hourglass_emit(item, length);
}
