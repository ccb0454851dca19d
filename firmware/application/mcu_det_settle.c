/* The main object is the one at rest while its score is at least 3/4 of the top score: two objects with similar scores
 * alternate in rank, which is not a motion. A rest survives missed detections for up to MAX_GAP_MICROSECONDS. One
 * frame counts as at most half of that: otherwise one missed detection after a pause, such as a download by `capture`,
 * would end the rest, which would then be reported again. */
#include "mcu_det_settle.h"

#define MAX_GAP_MICROSECONDS 300000u

static uint32_t add_saturating(uint32_t a, uint32_t b)
{
    return a + b < a ? UINT32_MAX : a + b;
}

bool mcu_det_settle_update(mcu_det_settle *settle, const mcu_det_settle_config *config, const mcu_det_object *objects,
                           size_t object_count, uint32_t elapsed_microseconds)
{
    settle->rest_microseconds = add_saturating(settle->rest_microseconds, elapsed_microseconds);
    settle->unseen_microseconds +=
        elapsed_microseconds < MAX_GAP_MICROSECONDS / 2 ? elapsed_microseconds : MAX_GAP_MICROSECONDS / 2;
    for (size_t index = 0; index < object_count && 4 * objects[index].score >= 3 * objects[0].score; index++) {
        if ((float)mcu_det_compute_iou(objects[index].box, settle->reference_box) >= config->min_iou) {
            const bool has_settled = !settle->is_reported && settle->rest_microseconds >= config->rest_microseconds;
            settle->is_reported |= has_settled;
            settle->unseen_microseconds = 0;
            return has_settled;
        }
    }
    /* One stray box must not end a reported rest, or the same rest would be reported again. */
    if (settle->unseen_microseconds > MAX_GAP_MICROSECONDS || (object_count && !settle->is_reported)) {
        const mcu_det_rectangle empty_box = {0, 0, 0, 0};
        *settle = (mcu_det_settle){object_count ? objects[0].box : empty_box, 0, 0, false};
    }
    return false;
}
