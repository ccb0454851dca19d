/* Resize a frame into the network input. Bit-exact with mcu-det's converters/detection/preprocess.py.
 *
 * Each input pixel is the mean of a window of the frame that is centered on it. The window is as wide as an input
 * pixel or a frame pixel, whichever is wider: an area filter on an axis that shrinks, and linear interpolation on one
 * that grows. The filter is separable: a vertical pass, then a horizontal pass, each with integer weights that sum to
 * 256 and rounding to 8 bits. The frame is processed in vertical strips, so the workspace size is independent of the
 * frame size.
 *
 * Requires INPUT_CHANNELS, INPUT_IS_BGR, PAD_PIXEL, QUANTIZE_PIXEL(channel, pixel), which maps a pixel value to the
 * int8 input value, and INPUT_IS_OFFSET_ONLY, which is 1 if that mapping is pixel - 128. If HALVING_KERNELS is defined,
 * it lists the generated kernels by pixel format, and QUANTIZATION_TABLES is their argument. */
#ifndef MCU_DET_RESIZE_H
#define MCU_DET_RESIZE_H

#include <string.h>

#include "mcu_det_pixels.h"
#include "mcu_det_placement.h"

#define WEIGHT_SUM 256u
#define LANE_ROUNDING 0x00800080u /* rounds both lanes */
#define MAX_DOWNSCALE 300u    /* guarantees that the taps of one input pixel fit in a strip */
#define STRIP_PAIRS 168u
#define STRIP_WORDS 520u
#define MAX_HALVED_WIDTH 340u
#define FOLDS_OFFSET_INTO_SUM (INPUT_IS_OFFSET_ONLY && INPUT_CHANNELS == 3) /* saves the subtraction of 128 */
/* Rounds the top byte of each sum; bit 31 adds 128 modulo 256, which converts the pixel to int8. */
#define INITIAL_ROW_SUM ((1u << 23) | ((uint32_t)FOLDS_OFFSET_INTO_SUM << 31))

typedef struct {
    pixel_pair row[STRIP_PAIRS];   /* one row of the strip, after the vertical pass */
    uint32_t columns[STRIP_WORDS]; /* per input column: a byte offset into `row`, then `span` weight pairs */
} strip_workspace;

typedef union {
    strip_workspace strip;
    pixel_pair partial_sums[MAX_HALVED_WIDTH];
} resize_workspace;

/* Positions and widths are in a unit in which every window edge is an integer. */
typedef struct {
    uint32_t target;       /* length in pixels of the resize region */
    uint32_t pixel_width;  /* of a frame pixel */
    uint32_t window_width;
    uint32_t step, offset; /* window `index` starts at index * step - offset, */
    uint32_t max_start;    /* clamped to [0, max_start], which equals replicating the border pixel */
} resize_axis;

typedef struct {
    uint32_t first_pair, pair_count; /* pixel pairs of a frame row */
    uint32_t column_count, span;     /* network input columns, and the pixel pairs that each reads */
} resize_strip;

MCU_DET_INLINE resize_axis create_axis(uint32_t source, uint32_t target)
{
    const resize_axis shrinking = {target, target, source, source, 0, (target - 1) * source};
    const resize_axis growing = {target, 2 * target, 2 * target, 2 * source, target - source, (source - 1) * 2 * target};
    return source >= target ? shrinking : growing;
}

MCU_DET_INLINE uint32_t get_window_start(resize_axis axis, uint32_t index)
{
    const uint32_t position = index * axis.step;
    if (!axis.offset) { /* no window of a shrinking axis crosses the border */
        return position;
    }
    const uint32_t start = position > axis.offset ? position - axis.offset : 0;
    return start < axis.max_start ? start : axis.max_start;
}

MCU_DET_INLINE uint32_t get_first_tap(resize_axis axis, uint32_t start)
{
    return start / axis.pixel_width;
}

MCU_DET_INLINE uint32_t get_last_tap(resize_axis axis, uint32_t start)
{
    return (start + axis.window_width - 1) / axis.pixel_width;
}

/* Return the total weight, 0 to WEIGHT_SUM, that the window at `start` gives to the source pixels before `edge`. The
 * weight of one tap is the difference of two such values, so the weights sum to WEIGHT_SUM exactly. */
MCU_DET_INLINE uint32_t get_cumulative_weight(resize_axis axis, uint32_t start, uint32_t edge)
{
    const uint32_t position = edge * axis.pixel_width, width = axis.window_width;
    if (position <= start) {
        return 0;
    }
    const uint32_t overlap = position - start;
    return overlap >= width ? WEIGHT_SUM : (overlap * WEIGHT_SUM + width / 2) / width;
}

/* ---- Vertical pass ---- */

MCU_DET_INLINE pixel_pair add_weighted(pixel_pair sum, pixel_pair pair, uint32_t weight)
{
    pixel_pair result = {sum.r + pair.r * weight, sum.g + pair.g * weight, sum.b + pair.b * weight};
    return result;
}

MCU_DET_INLINE pixel_pair normalize_sums(pixel_pair sum, uint32_t lane_mask)
{
    pixel_pair result = {(sum.r >> 8) & lane_mask, (sum.g >> 8) & lane_mask, (sum.b >> 8) & lane_mask};
    return result;
}

/* One or two frame rows to accumulate into the filtered row. The first phase adds the rounding constant, and the
 * last divides by WEIGHT_SUM. */
typedef struct {
    const uint8_t *upper, *lower;
    uint32_t upper_weight, lower_weight;
    enum { START_WITH_TWO_ROWS, ACCUMULATE_ROW, FINISH_WITH_ROW, BLEND_TWO_ROWS } phase;
} row_taps;

MCU_DET_INLINE void blend_rows_inline(mcu_det_format format, const row_taps *rows, pixel_pair *restrict out,
                                      uint32_t pair_count)
{
    const uint32_t lane_mask = force_into_register(LANE_MASK), rounding = force_into_register(LANE_ROUNDING);
    const pixel_pair rounding_pair = {rounding, rounding, rounding}, *end = out + pair_count;
    const uint8_t *upper = rows->upper, *lower = rows->lower;
    const uint32_t upper_weight = rows->upper_weight, lower_weight = rows->lower_weight;
    const size_t pair_bytes = 2 * get_bytes_per_pixel(format);
    switch (rows->phase) {
    case START_WITH_TWO_ROWS:
        for (; out != end; out++, upper += pair_bytes, lower += pair_bytes) {
            pixel_pair sum = add_weighted(rounding_pair, read_pixel_pair(upper, format, lane_mask), upper_weight);
            *out = add_weighted(sum, read_pixel_pair(lower, format, lane_mask), lower_weight);
        }
        break;
    case ACCUMULATE_ROW:
        for (; out != end; out++, upper += pair_bytes) {
            *out = add_weighted(*out, read_pixel_pair(upper, format, lane_mask), upper_weight);
        }
        break;
    case FINISH_WITH_ROW:
        for (; out != end; out++, upper += pair_bytes) {
            *out = normalize_sums(add_weighted(*out, read_pixel_pair(upper, format, lane_mask), upper_weight),
                                  lane_mask);
        }
        break;
    case BLEND_TWO_ROWS:
        for (; out != end; out++, upper += pair_bytes, lower += pair_bytes) {
            pixel_pair sum = add_weighted(rounding_pair, read_pixel_pair(upper, format, lane_mask), upper_weight);
            *out = normalize_sums(add_weighted(sum, read_pixel_pair(lower, format, lane_mask), lower_weight),
                                  lane_mask);
        }
        break;
    }
}

/* Each case inlines the loops with a constant `format`. */
MCU_DET_NOINLINE void blend_rows(mcu_det_format format, const row_taps *rows, pixel_pair *out, uint32_t pair_count)
{
    switch (format) {
#define BLEND_CASE(FORMAT) case FORMAT: blend_rows_inline(FORMAT, rows, out, pair_count); break
        BLEND_CASE(MCU_DET_RGB888);
        BLEND_CASE(MCU_DET_BGR888);
        BLEND_CASE(MCU_DET_RGB565_LE);
        BLEND_CASE(MCU_DET_RGB565_BE);
        BLEND_CASE(MCU_DET_XRGB8888);
        BLEND_CASE(MCU_DET_YUYV);
        BLEND_CASE(MCU_DET_YUYV_FULL);
        BLEND_CASE(MCU_DET_GRAY8);
#undef BLEND_CASE
    }
}

/* The last pixel of an odd-width row is blended from a copy, because reading its pair would overrun the row. */
static void blend_strip(const mcu_det_frame *frame, row_taps rows, const resize_strip *strip, pixel_pair *out)
{
    uint32_t full_pairs = strip->pair_count - (2 * (strip->first_pair + strip->pair_count) > frame->width);
    blend_rows(frame->format, &rows, out, full_pairs);
    if (full_pairs < strip->pair_count) {
        uint8_t upper[8] = {0}, lower[8] = {0};
        size_t pixel_bytes = get_bytes_per_pixel(frame->format);
        rows.upper = memcpy(upper, rows.upper + 2 * full_pairs * pixel_bytes, pixel_bytes);
        rows.lower = memcpy(lower, rows.lower + 2 * full_pairs * pixel_bytes, pixel_bytes);
        blend_rows(frame->format, &rows, out + full_pairs, 1);
    }
}

static void filter_columns(const mcu_det_frame *frame, resize_axis vertical, uint32_t y, const resize_strip *strip,
                           pixel_pair *out)
{
    const size_t stride = frame->stride; /* resolved by the caller */
    const uint32_t start = get_window_start(vertical, y);
    const uint32_t first = get_first_tap(vertical, start), last = get_last_tap(vertical, start);
    uint32_t cumulative = get_cumulative_weight(vertical, start, first + 2);
    row_taps rows;
    rows.upper = (const uint8_t *)frame->pixels + first * stride;
    rows.upper += 2 * strip->first_pair * get_bytes_per_pixel(frame->format);
    rows.lower = rows.upper + (last > first ? stride : 0);
    rows.upper_weight = get_cumulative_weight(vertical, start, first + 1);
    rows.lower_weight = cumulative - rows.upper_weight;
    rows.phase = last > first + 1 ? START_WITH_TWO_ROWS : BLEND_TWO_ROWS;
    blend_strip(frame, rows, strip, out);
    for (uint32_t tap = first + 2; tap <= last; tap++) {
        rows.upper = rows.lower += stride;
        rows.upper_weight = get_cumulative_weight(vertical, start, tap + 1) - cumulative;
        rows.phase = tap == last ? FINISH_WITH_ROW : ACCUMULATE_ROW;
        blend_strip(frame, rows, strip, out);
        cumulative += rows.upper_weight;
    }
}

/* ---- Horizontal pass ---- */

/* Return the maximum number of pixel pairs that one input column reads. */
static uint32_t compute_max_span(resize_axis horizontal)
{
    uint32_t span = 1;
    for (uint32_t x = 0; x < horizontal.target; x++) {
        const uint32_t start = get_window_start(horizontal, x);
        if (x && !horizontal.offset && start % (2 * horizontal.pixel_width) == 0) {
            break; /* this window starts at a pair, as window 0 does, so the spans repeat from here */
        }
        uint32_t pair_count = get_last_tap(horizontal, start) / 2 - get_first_tap(horizontal, start) / 2 + 1;
        span = pair_count > span ? pair_count : span;
    }
    return span;
}

/* Plan a strip of as many input columns, from `x` on, as fit in the workspace, and write their weights to `words`. */
static resize_strip plan_strip(resize_axis horizontal, uint32_t x, uint32_t span, uint32_t *words)
{
    resize_strip strip = {get_first_tap(horizontal, get_window_start(horizontal, x)) / 2, 0, 0, span};
    for (; x < horizontal.target && (strip.column_count + 1) * (1 + span) < STRIP_WORDS; x++, strip.column_count++) {
        const uint32_t start = get_window_start(horizontal, x);
        uint32_t pair = get_first_tap(horizontal, start) / 2, cumulative = 0;
        if (pair - strip.first_pair + span > STRIP_PAIRS) {
            break;
        }
        *words++ = (pair - strip.first_pair) * (uint32_t)sizeof(pixel_pair);
        for (uint32_t end = pair + span; pair < end; pair++) {
            uint32_t after_left = get_cumulative_weight(horizontal, start, 2 * pair + 1);
            uint32_t after_right = get_cumulative_weight(horizontal, start, 2 * pair + 2);
            /* The lanes are swapped, so that the top half of (pair * weights) is left * left weight + right * right
             * weight. */
            *words++ = pack_lanes(after_right - after_left, after_left - cumulative);
            cumulative = after_right;
        }
        strip.pair_count = get_last_tap(horizontal, start) / 2 - strip.first_pair + 1;
    }
    *words = 0;
    return strip;
}

MCU_DET_INLINE void store_pixel(int8_t *out, uint32_t r, uint32_t g, uint32_t b)
{
#if INPUT_CHANNELS == 1
    out[0] = QUANTIZE_PIXEL(0, (77 * r + 150 * g + 29 * b + 128) >> 8);
#else
    out[0] = QUANTIZE_PIXEL(0, INPUT_IS_BGR ? b : r);
    out[1] = QUANTIZE_PIXEL(1, g);
    out[2] = QUANTIZE_PIXEL(2, INPUT_IS_BGR ? r : b);
#endif
}

/* Store the pixel in the top bytes of `sum`, which started from INITIAL_ROW_SUM. */
MCU_DET_INLINE void store_row_sum(int8_t *out, pixel_pair sum)
{
    const uint32_t r = sum.r >> 24, g = sum.g >> 24, b = sum.b >> 24;
    if (FOLDS_OFFSET_INTO_SUM) {
        out[INPUT_IS_BGR ? 2 : 0] = (int8_t)r;
        out[1] = (int8_t)g;
        out[INPUT_IS_BGR ? 0 : 2] = (int8_t)b;
    } else {
        store_pixel(out, r, g, b);
    }
}

MCU_DET_INLINE void filter_row_inline(uint32_t span, const strip_workspace *workspace, uint32_t column_count,
                                      int8_t *restrict out)
{
    const uint32_t initial_sum = force_into_register(INITIAL_ROW_SUM);
    const uint32_t *words = workspace->columns, *end = words + column_count * (1 + span);
    const char *row = (const char *)workspace->row;
    const pixel_pair *pairs = (const pixel_pair *)(const void *)(row + words[0]);
    do {
        pixel_pair sum = {initial_sum, initial_sum, initial_sum};
        MCU_DET_UNROLL
        for (uint32_t i = 0; i < span; i++) {
            const uint32_t weights = words[1 + i];
            sum = add_weighted(sum, pairs[i], weights);
        }
        words += 1 + span;
        pairs = (const pixel_pair *)(const void *)(row + words[0]); /* preloaded to hide the load latency */
        store_row_sum(out, sum);
        out += INPUT_CHANNELS;
    } while (words != end);
}

MCU_DET_NOINLINE void filter_row(const resize_strip *strip, const strip_workspace *workspace, int8_t *out)
{
    if (strip->span == 1) {
        filter_row_inline(1, workspace, strip->column_count, out);
    } else if (strip->span == 2) {
        filter_row_inline(2, workspace, strip->column_count, out);
    } else if (strip->span == 3) {
        filter_row_inline(3, workspace, strip->column_count, out);
    } else {
        filter_row_inline(strip->span, workspace, strip->column_count, out);
    }
}

/* ---- Single-pass kernels for common ratios, bit-exact with the two passes ---- */

#ifdef HALVING_KERNELS
/* resize_kernels.py generates the kernels, and has their equations. */
typedef struct {
    int8_t *out;
    const uint8_t *upper, *lower;
    pixel_pair *partial_sums, *partial_sums_end;
    uint32_t upper_weight, lower_weight, next_weight;
    const void *tables;
} halving_arguments;

/* Resize a frame of twice the region's width and at most twice its height, so that a window covers at most 3 rows.
 * Return 0 if no kernel takes the format or the width: each costs code size, so only camera formats have one. */
static int halve_frame(const mcu_det_frame *frame, resize_axis vertical, int8_t *out, pixel_pair *partial_sums)
{
    static void (*const kernels[MCU_DET_GRAY8 + 1])(const void *) = HALVING_KERNELS;
    void (*const kernel)(const void *) = kernels[frame->format];
    if (!kernel || frame->width % 4 || frame->width / 2 > MAX_HALVED_WIDTH) {
        return 0;
    }
#ifndef __ARM_FEATURE_UNALIGNED /* the kernels load words and store halfwords */
    if (((uintptr_t)frame->pixels | frame->stride) % 4 || ((uintptr_t)out | INPUT_WIDTH) % 2) {
        return 0;
    }
#endif
    halving_arguments call = {out, 0, 0, partial_sums, partial_sums + frame->width / 2, 0, 0, 0, QUANTIZATION_TABLES};
    for (pixel_pair *sum = partial_sums; sum != call.partial_sums_end; sum++) {
        sum->r = sum->g = sum->b = LANE_ROUNDING;
    }
    for (uint32_t y = 0; y < vertical.target; y++, call.out += INPUT_WIDTH * INPUT_CHANNELS) {
        const uint32_t start = get_window_start(vertical, y), last = get_last_tap(vertical, start);
        const uint32_t before_last = get_cumulative_weight(vertical, start, last);
        call.lower = (const uint8_t *)frame->pixels + (size_t)last * frame->stride;
        call.upper = last ? call.lower - frame->stride : call.lower;
        call.upper_weight = before_last - call.next_weight;
        call.lower_weight = WEIGHT_SUM - before_last;
        /* The weight of the next window before its last two rows, which is 0 unless it covers three. */
        const uint32_t next_start = get_window_start(vertical, y + 1), next_last = get_last_tap(vertical, next_start);
        call.next_weight = next_last ? get_cumulative_weight(vertical, next_start, next_last - 1) : 0;
        kernel(&call);
    }
    return 1;
}
#endif

/* Quantize a GRAY8 frame that already has the size of the region. */
static void quantize_gray_frame(const mcu_det_frame *frame, uint32_t row_count, int8_t *restrict out)
{
    const uint8_t *row = (const uint8_t *)frame->pixels;
    const uint32_t width = frame->width;
    for (uint32_t y = 0; y < row_count; y++) {
        for (uint32_t x = 0; x < width; x++) {
            const uint32_t gray = row[(size_t)y * frame->stride + x];
            store_pixel(out + (y * INPUT_WIDTH + x) * INPUT_CHANNELS, gray, gray, gray);
        }
    }
}

/* ---- Whole frame ---- */

static void fill_padding_run(int8_t *out, uint32_t pixel_count)
{
    for (; pixel_count; pixel_count--, out += INPUT_CHANNELS) {
        store_pixel(out, PAD_PIXEL, PAD_PIXEL, PAD_PIXEL);
    }
}

static void fill_padding(resize_region region, int8_t *input)
{
    uint32_t filled = 0;
    for (uint32_t y = region.top; y < region.top + region.height; y++) {
        uint32_t row_start = y * INPUT_WIDTH + region.left;
        fill_padding_run(input + filled * INPUT_CHANNELS, row_start - filled);
        filled = row_start + region.width;
    }
    fill_padding_run(input + filled * INPUT_CHANNELS, INPUT_WIDTH * INPUT_HEIGHT - filled);
}

static int resize_frame(const mcu_det_frame *frame, int8_t *input, resize_workspace *buffers)
{
    if (!has_valid_size(frame) || !has_valid_layout(frame)) {
        return MCU_DET_BAD_FRAME;
    }
    const resize_region region = compute_resize_region(frame);
    const resize_axis horizontal = create_axis(frame->width, region.width);
    const resize_axis vertical = create_axis(region.row_count, region.height);
    if (frame->width > region.width * MAX_DOWNSCALE) {
        return MCU_DET_BAD_FRAME;
    }
    if (KEEPS_ASPECT_RATIO) {
        fill_padding(region, input);
    }
    mcu_det_frame cropped = *frame;
    cropped.stride = (uint32_t)get_row_stride(frame);
    cropped.pixels = (const uint8_t *)frame->pixels + (size_t)region.first_row * cropped.stride;
    int8_t *const out = input + (region.top * INPUT_WIDTH + region.left) * INPUT_CHANNELS;
    if (frame->format == MCU_DET_GRAY8 && frame->width == region.width && region.row_count == region.height) {
        quantize_gray_frame(&cropped, region.height, out);
        return 0;
    }
#ifdef HALVING_KERNELS
    if (frame->width == 2 * region.width && region.row_count <= 2 * region.height &&
        halve_frame(&cropped, vertical, out, buffers->partial_sums)) {
        return 0;
    }
#endif
    strip_workspace *const workspace = &buffers->strip;
    const uint32_t span = compute_max_span(horizontal);
    for (uint32_t x = 0; x < region.width;) {
        const resize_strip strip = plan_strip(horizontal, x, span, workspace->columns);
        for (uint32_t y = 0; y < region.height; y++) {
            filter_columns(&cropped, vertical, y, &strip, workspace->row);
            filter_row(&strip, workspace, out + (y * INPUT_WIDTH + x) * INPUT_CHANNELS);
        }
        x += strip.column_count;
    }
    return 0;
}

#endif
