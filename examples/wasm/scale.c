// A linear calibration. With config="temperature 1.8 32", it turns Celsius into Fahrenheit.

#include "hourglass.h"

static char field[64];
static Milli factor, offset;

// The output depends only on the current item, so circuits can share one copy of the module.
EXPORT(stateless) void stateless(void) {}

EXPORT(init) void init(uint32_t length) {
    (void)length;
    const char *rest = read_config(field, sizeof(field));
    if (!parse_number(&rest, &factor) || !parse_number(&rest, &offset) || factor > 1000000 || factor < -1000000) {
        FAIL("write config=\"FIELD FACTOR OFFSET\", with a factor of at most 1000");
    }
}

EXPORT(on_item) void on_item(uint32_t input, uint32_t length, int64_t time) {
    (void)input, (void)length, (void)time;
    Milli value = 0;
    if (read_field(field, &value)) emit_field(field, value * factor / 1000 + offset);
}
