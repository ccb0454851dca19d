/* A step of up to 1.5 frame pixels is sampled bilinearly. A longer one averages n x n nearest samples, with n = 2, 4 or
 * 8, which limits aliasing. Right shifts of negative values are arithmetic. */
#include "mcu_det_crop.h"

#include "mcu_det_pixels.h"

#define FRACTION_BITS 12
#define ONE_PIXEL (1 << FRACTION_BITS)
#define MIN_STEP (ONE_PIXEL / 64)
#define MAX_STEP (ONE_PIXEL * 64)
#define ROW_HEIGHT_DIVISOR 2 /* a levelled row takes at most half of the crop's height */

static int32_t get_max(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

static int32_t get_min(int32_t a, int32_t b)
{
    return a < b ? a : b;
}

static int32_t get_step_length(int32_t step_x, int32_t step_y)
{
    return get_max(get_max(step_x, -step_x), get_max(step_y, -step_y));
}

mcu_det_crop_region mcu_det_enclose_box(mcu_det_rectangle box, int32_t width, int32_t height, int32_t margin)
{
    const int32_t scale = 256 + 2 * margin; /* Q8, which with the box's Q4 gives Q12 */
    const int32_t step = get_max((box.x2 - box.x1) * scale / width, (box.y2 - box.y1) * scale / height);
    const mcu_det_crop_region region = {mcu_det_get_center_x(box) * (ONE_PIXEL / MCU_DET_SUBPIXELS),
                                        mcu_det_get_center_y(box) * (ONE_PIXEL / MCU_DET_SUBPIXELS),
                                        get_min(get_max(step, MIN_STEP), MAX_STEP), 0, width, height};
    return region;
}

/* Map the crop point (`x`, `y`) to the frame, in place; both are in subpixels. */
static void map_point_to_frame(const mcu_det_crop_region *region, int32_t *x, int32_t *y)
{
    const int64_t right = *x - 8 * region->width, down = *y - 8 * region->height;
    *x = (int32_t)(((int64_t)region->center_x * 16 + right * region->step_x - down * region->step_y) >> FRACTION_BITS);
    *y = (int32_t)(((int64_t)region->center_y * 16 + right * region->step_y + down * region->step_x) >> FRACTION_BITS);
}

mcu_det_rectangle mcu_det_map_box_to_frame(const mcu_det_crop_region *region, mcu_det_rectangle box)
{
    mcu_det_rectangle bounds = {INT32_MAX, INT32_MAX, INT32_MIN, INT32_MIN};
    for (int corner = 0; corner < 4; corner++) {
        int32_t x = corner & 1 ? box.x2 : box.x1, y = corner & 2 ? box.y2 : box.y1;
        map_point_to_frame(region, &x, &y);
        bounds = (mcu_det_rectangle){get_min(bounds.x1, x), get_min(bounds.y1, y), get_max(bounds.x2, x),
                                     get_max(bounds.y2, y)};
    }
    return bounds;
}

/* In the old crop's pixels the new step is zoom * (1, slope), which is composed with the old step as a product of
 * complex numbers. */
void mcu_det_level_region(mcu_det_crop_region *region, const mcu_det_row *row, int32_t margin)
{
    int32_t left = INT32_MAX, right = INT32_MIN, total_height = 0;
    for (size_t index = 0; index < row->count; index++) {
        const mcu_det_rectangle box = row->objects[index]->box;
        left = get_min(left, box.x1);
        right = get_max(right, box.x2);
        total_height += box.y2 - box.y1;
    }
    const int64_t zoom = get_max((right - left) * (256 + 2 * margin) / region->width,
                                 total_height / (int32_t)row->count * 256 * ROW_HEIGHT_DIVISOR / region->height);
    const int64_t slope = row->slope;
    const int32_t step_x =
        (int32_t)(((region->step_x - ((region->step_y * slope) >> MCU_DET_SLOPE_BITS)) * zoom) >> FRACTION_BITS);
    const int32_t step_y =
        (int32_t)(((region->step_y + ((region->step_x * slope) >> MCU_DET_SLOPE_BITS)) * zoom) >> FRACTION_BITS);
    if (get_step_length(step_x, step_y) < MIN_STEP || get_step_length(step_x, step_y) > MAX_STEP) {
        return;
    }
    int32_t x = (left + right) >> 1, y = row->mean_y + (((x - row->mean_x) * row->slope) >> MCU_DET_SLOPE_BITS);
    map_point_to_frame(region, &x, &y);
    region->center_x = x * (ONE_PIXEL / MCU_DET_SUBPIXELS);
    region->center_y = y * (ONE_PIXEL / MCU_DET_SUBPIXELS);
    region->step_x = step_x;
    region->step_y = step_y;
}

/* Weighted sums of up to 256 * 255: red in the low half of `red_blue`, and blue in the high half. */
typedef struct {
    uint32_t red_blue, green;
} color_sum;

/* Add `weight` times the pixel at (`x`, `y`), clamped to `frame`, whose stride is not 0. */
MCU_DET_INLINE void accumulate_pixel(color_sum *sum, const mcu_det_frame *frame, mcu_det_format format, int32_t x,
                                     int32_t y, uint32_t weight)
{
    x = get_min(get_max(x, 0), (int32_t)frame->width - 1);
    y = get_min(get_max(y, 0), (int32_t)frame->height - 1);
    const uint8_t *row = (const uint8_t *)frame->pixels + (size_t)y * frame->stride;
    if (format == MCU_DET_GRAY8) {
        sum->green += weight * row[x];
        sum->red_blue = pack_lanes(sum->green, sum->green);
        return;
    }
    /* Pixels are read in pairs, which for YUYV start at an even column. */
    const int32_t pair_x = get_min(x & ~1, (int32_t)frame->width - 2), shift = 16 * (x - pair_x);
    const pixel_pair pair = read_pixel_pair(row + (size_t)pair_x * get_bytes_per_pixel(format), format, LANE_MASK);
    sum->red_blue += weight * pack_lanes((pair.r >> shift) & 0xFF, (pair.b >> shift) & 0xFF);
    sum->green += weight * ((pair.g >> shift) & 0xFF);
}

/* Return the weighted sum of a 2x2 block, from one channel of its `upper` and `lower` pixel pairs. The weights of the
 * right column and of the lower row are in 1/16. With both lanes under 4,096, the high half of the product with
 * `column_weights` is left * (16 - across) + right * across. */
MCU_DET_INLINE uint32_t blend_block(uint32_t upper, uint32_t lower, uint32_t across, uint32_t below)
{
    const uint32_t column_weights = pack_lanes(across, 16 - across);
    return ((upper * (16 - below) + lower * below) * column_weights) >> 16;
}

/* Sample `frame` bilinearly at (`x`, `y`), which are in 1/16 pixel and relative to pixel centers. */
MCU_DET_INLINE color_sum interpolate_pixel(const mcu_det_frame *frame, mcu_det_format format, int32_t x, int32_t y)
{
    const int32_t left = x >> 4, top = y >> 4;
    const uint32_t across = (uint32_t)x & 15, below = (uint32_t)y & 15;
    const int is_pair_aligned = (format != MCU_DET_YUYV && format != MCU_DET_YUYV_FULL) || left % 2 == 0;
    color_sum sum = {0, 0};
    if ((uint32_t)left < frame->width - 1 && (uint32_t)top < frame->height - 1 && is_pair_aligned) {
        const uint8_t *bytes =
            (const uint8_t *)frame->pixels + (size_t)top * frame->stride + (size_t)left * get_bytes_per_pixel(format);
        const pixel_pair upper = read_pixel_pair(bytes, format, LANE_MASK);
        const pixel_pair lower = read_pixel_pair(bytes + frame->stride, format, LANE_MASK);
        sum.red_blue =
            pack_lanes(blend_block(upper.r, lower.r, across, below), blend_block(upper.b, lower.b, across, below));
        sum.green = blend_block(upper.g, lower.g, across, below);
        return sum;
    }
    for (int corner = 0; corner < 4; corner++) {
        const uint32_t weight = (corner & 1 ? across : 16 - across) * (corner & 2 ? below : 16 - below);
        accumulate_pixel(&sum, frame, format, left + (corner & 1), top + (corner >> 1), weight);
    }
    return sum;
}

MCU_DET_INLINE void sample_rows(mcu_det_frame frame, mcu_det_format frame_format, mcu_det_crop_region region,
                                mcu_det_format format, uint8_t *pixels)
{
    int bits = 0; /* log2 of the samples per axis of one crop pixel */
    while (bits < 3 && 2 * get_step_length(region.step_x, region.step_y) > ((3 * ONE_PIXEL) << bits)) {
        bits++;
    }
    const int32_t half_x = region.step_x >> (bits + 1), half_y = region.step_y >> (bits + 1), side = 1 << bits;
    for (int32_t row = 0; row < region.height; row++) {
        const int32_t right = 1 - region.width * side, down = (2 * row - region.height) * side + 1;
        int32_t x = region.center_x + right * half_x - down * half_y;
        int32_t y = region.center_y + right * half_y + down * half_x;
        for (int32_t column = 0; column < region.width; column++, x += 2 * side * half_x, y += 2 * side * half_y) {
            color_sum sum = {0, 0};
            if (bits) {
                for (int32_t j = 0; j < 2 * side; j += 2) {
                    for (int32_t i = 0; i < 2 * side; i += 2) {
                        accumulate_pixel(&sum, &frame, frame_format, (x + i * half_x - j * half_y) >> FRACTION_BITS,
                                         (y + i * half_y + j * half_x) >> FRACTION_BITS, 256u >> (2 * bits));
                    }
                }
            } else {
                sum = interpolate_pixel(&frame, frame_format, (x - ONE_PIXEL / 2) >> 8, (y - ONE_PIXEL / 2) >> 8);
            }
            const uint32_t red_blue = ((sum.red_blue + 0x00800080u) >> 8) & LANE_MASK;
            const uint32_t red = red_blue & 0xFF, green = (sum.green + 128) >> 8, blue = red_blue >> 16;
            if (format == MCU_DET_GRAY8) {
                *pixels++ = (uint8_t)((77 * red + 150 * green + 29 * blue + 128) >> 8);
            } else {
                *pixels++ = (uint8_t)red;
                *pixels++ = (uint8_t)green;
                *pixels++ = (uint8_t)blue;
            }
        }
    }
}

int mcu_det_sample_crop(const mcu_det_frame *frame, const mcu_det_crop_region *region, mcu_det_format format,
                        uint8_t *pixels)
{
    if (!has_valid_layout(frame) || frame->width < 2 || !frame->height) {
        return MCU_DET_BAD_FRAME;
    }
    mcu_det_frame source = *frame;
    source.stride = (uint32_t)get_row_stride(frame);
    switch (frame->format) { /* the cameras' formats get a loop without a branch on the format */
    case MCU_DET_GRAY8:
        sample_rows(source, MCU_DET_GRAY8, *region, format, pixels);
        break;
    case MCU_DET_RGB565_LE:
        sample_rows(source, MCU_DET_RGB565_LE, *region, format, pixels);
        break;
    default:
        sample_rows(source, frame->format, *region, format, pixels);
    }
    return 0;
}
