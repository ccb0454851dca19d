/* The region of the network input that a resized frame occupies.
 * Requires INPUT_WIDTH, INPUT_HEIGHT, KEEPS_ASPECT_RATIO, FITS_WIDTH and IS_CENTERED. */
#ifndef MCU_DET_PLACEMENT_H
#define MCU_DET_PLACEMENT_H

#include "mcu_det.h"

#define MAX_FRAME_SIDE 65535u

typedef struct {
    uint32_t left, top, width, height; /* destination rectangle, in input pixels */
    uint32_t first_row, row_count;     /* source rows of the frame */
} resize_region;

static int has_valid_size(const mcu_det_frame *frame)
{
    return frame && frame->width - 1 < MAX_FRAME_SIDE && frame->height - 1 < MAX_FRAME_SIDE;
}

static uint32_t scale_side(uint32_t side, uint32_t numerator, uint32_t denominator)
{
    uint32_t scaled = (side * numerator + denominator / 2) / denominator;
    return scaled ? scaled : 1;
}

static resize_region compute_resize_region(const mcu_det_frame *frame)
{
    resize_region region = {0, 0, INPUT_WIDTH, INPUT_HEIGHT, 0, frame->height};
    if (KEEPS_ASPECT_RATIO) {
        if (frame->width * INPUT_HEIGHT > frame->height * INPUT_WIDTH) {
            region.height = scale_side(frame->height, INPUT_WIDTH, frame->width);
        } else if (FITS_WIDTH) {
            region.row_count = scale_side(frame->width, INPUT_HEIGHT, INPUT_WIDTH);
        } else {
            region.width = scale_side(frame->width, INPUT_HEIGHT, frame->height);
        }
    }
    if (KEEPS_ASPECT_RATIO && IS_CENTERED) {
        region.left = (INPUT_WIDTH - region.width) / 2;
        region.top = (INPUT_HEIGHT - region.height) / 2;
        region.first_row = (frame->height - region.row_count) / 2;
    }
    return region;
}

#endif
