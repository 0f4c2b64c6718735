// Pairs the nth reading of its first input with the nth of its second, whichever comes first.
//
// With config="temperature min", it emits the lesser of each pair. With "temperature below", it emits the second
// value if that is below the first.

#include "hourglass.h"

enum { LONGEST_LEAD = 65536 };

static char field[64];
static bool wants_minimum;
// The readings of the input that is ahead.
static Milli waiting[LONGEST_LEAD];
static uint32_t leader, oldest, count;

EXPORT(init) void init(uint32_t length) {
    (void)length;
    const char *mode = read_config(field, sizeof(field));
    if (*mode != 'm' && *mode != 'b') FAIL("write config=\"FIELD min\" or \"FIELD below\"");
    wants_minimum = *mode == 'm';
}

EXPORT(on_item) void on_item(uint32_t input, uint32_t length, int64_t time) {
    (void)length, (void)time;
    Milli pair[2] = {0, 0};
    if (input > 1) FAIL("it takes two inputs");
    if (!read_field(field, &pair[input])) return;
    if (count == 0 || input == leader) {
        if (count == LONGEST_LEAD) FAIL("one input is 65,536 readings ahead of the other");
        waiting[(oldest + count++) % LONGEST_LEAD] = pair[input];
        leader = input;
        return;
    }
    pair[1 - input] = waiting[oldest];
    oldest = (oldest + 1) % LONGEST_LEAD;
    count--;
    if (pair[1] < pair[0]) {
        emit_field(field, pair[1]);
    } else if (wants_minimum) {
        emit_field(field, pair[0]);
    }
}
