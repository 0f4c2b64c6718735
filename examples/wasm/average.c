// A moving average. With config="temperature 8", each item gives the mean of the last eight temperatures.
//
// The module needs no code to save or move its state, because the host copies its whole memory.

#include "hourglass.h"

enum { LARGEST_WINDOW = 4096 };

static char field[64];
static Milli ring[LARGEST_WINDOW], sum;
static uint32_t window, position, count;

EXPORT(init) void init(uint32_t length) {
    (void)length;
    const char *rest = read_config(field, sizeof(field));
    Milli size = 0;
    if (!parse_number(&rest, &size) || size < 1000 || size > LARGEST_WINDOW * 1000LL) {
        FAIL("write config=\"FIELD WINDOW\", with a window of 1 to 4096");
    }
    window = (uint32_t)(size / 1000);
}

EXPORT(on_item) void on_item(uint32_t input, uint32_t length, int64_t time) {
    (void)input, (void)length, (void)time;
    Milli sample = 0;
    if (!read_field(field, &sample)) return;
    sum += sample - ring[position];
    ring[position] = sample;
    position = (position + 1) % window;
    count += count < window;
    emit_field(field, sum / count);
}
