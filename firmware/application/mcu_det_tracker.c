/* Motion prediction and two-threshold association, after ByteTrack (Zhang et al., 2022).
 *
 * Each axis of a box's center has a constant-velocity Kalman filter. Noise is proportional to the box's size on that
 * axis, so in units of that size both axes share one covariance P, and the tracker does not depend on the frame's
 * size or aspect ratio. For a step of t seconds, with acceleration noise q and measurement noise r:
 *
 *     predict   center += t velocity        P = F P F' + q [t^3/3, t^2/2; t^2/2, t],   F = [1, t; 0, 1]
 *     correct   K = [P00; P01] / (P00 + r)  [center; velocity] += K (measured - center)   P -= K [P00, P01]
 *
 * The size follows its measurements with a first-order lag.
 *
 * Association takes pairs of one label by descending IoU, in three rounds:
 *   1. confirmed tracks with strong objects, whose score reaches the threshold;
 *   2. the remaining tracks that were matched in the previous frame, with weak objects;
 *   3. tentative tracks with the remaining strong objects.
 * Both boxes are first expanded by a margin that grows while a track is unseen, so that they still overlap after a long
 * step or an occlusion. A remaining object well above the threshold starts a tentative track.
 *
 * The host repeats these operations in IEEE double precision, so they must not be fused or reordered. */
#if defined(__clang__) || !defined(__GNUC__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("O2", "fp-contract=off")
#endif

#include "mcu_det_tracker.h"

#include <string.h>

#define MEASUREMENT_VARIANCE 0.01     /* r, in sizes^2 */
#define ACCELERATION_VARIANCE 0.125   /* q, in sizes^2 / s^3 */
#define INITIAL_VELOCITY_VARIANCE 4.0 /* in sizes^2 / s^2 */
#define SIZE_TIME_CONSTANT 0.25       /* in seconds */

/* Margins are in 1/256 of the box's size. A track with one hit has no velocity yet, so its margin grows faster. */
#define MARGIN_BASE 26u
#define MAX_MARGIN 128u
#define MICROSECONDS_PER_MARGIN 4096u
#define NEW_TRACK_MAX_MARGIN 256u
#define NEW_TRACK_MICROSECONDS_PER_MARGIN 1536u

#define STRONG_MIN_IOU 0.2f
#define WEAK_MIN_IOU 0.4f
#define CONFIRMATION_HITS 3
#define TENTATIVE_TIMEOUT_MICROSECONDS 300000u /* survives one miss at 7 frames per second */
#define RETENTION_MARGIN 8192 /* a score of 0.25; without it, objects of similar scores evict each other in turn */
#define MAX_COORDINATE 2097152.0 /* twice the largest frame; a box's side times a margin fits 32 bits */

typedef enum { CONFIRMED, RECENTLY_MATCHED, TENTATIVE } track_group;

/* The objects [first_index, end_index) of a frame, and which of them have been matched. */
typedef struct {
    const mcu_det_object *objects;
    bool *is_used;
    size_t first_index, end_index;
    float min_iou;
} candidate_range;

static double convert_to_seconds(uint32_t microseconds)
{
    return microseconds * 1e-6;
}

static int32_t round_coordinate(double value)
{
    const double clamped = value < -MAX_COORDINATE ? -MAX_COORDINATE : value > MAX_COORDINATE ? MAX_COORDINATE : value;
    return (int32_t)(clamped + 0.5);
}

static void update_box(mcu_det_track *track)
{
    track->object.box.x1 = round_coordinate(track->x.center - track->x.size * 0.5);
    track->object.box.y1 = round_coordinate(track->y.center - track->y.size * 0.5);
    track->object.box.x2 = round_coordinate(track->x.center + track->x.size * 0.5);
    track->object.box.y2 = round_coordinate(track->y.center + track->y.size * 0.5);
}

static void predict_track(mcu_det_track *track, uint32_t elapsed_microseconds)
{
    const double seconds = convert_to_seconds(elapsed_microseconds), noise = ACCELERATION_VARIANCE * seconds;
    track->x.center += track->x.velocity * seconds;
    track->y.center += track->y.velocity * seconds;
    track->position_variance +=
        seconds * (2 * track->covariance + seconds * (track->velocity_variance + noise * (1.0 / 3)));
    track->covariance += seconds * (track->velocity_variance + noise * 0.5);
    track->velocity_variance += noise;
    track->unseen_microseconds += elapsed_microseconds;
    track->is_matched = false;
    update_box(track);
}

static void correct_axis(mcu_det_track_axis *axis, int32_t start, int32_t end, const double gains[3])
{
    const double innovation = (start + end) * 0.5 - axis->center;
    axis->center += gains[0] * innovation;
    axis->velocity += gains[1] * innovation;
    axis->size += gains[2] * (end - start - axis->size);
}

static void correct_track(mcu_det_track *track, const mcu_det_object *object)
{
    const double inverse_variance = 1 / (track->position_variance + MEASUREMENT_VARIANCE);
    const double seconds = convert_to_seconds(track->unseen_microseconds);
    const double gains[3] = {track->position_variance * inverse_variance, track->covariance * inverse_variance,
                             seconds / (seconds + SIZE_TIME_CONSTANT)};
    correct_axis(&track->x, object->box.x1, object->box.x2, gains);
    correct_axis(&track->y, object->box.y1, object->box.y2, gains);
    track->velocity_variance -= gains[1] * track->covariance;
    track->covariance *= 1 - gains[0];
    track->position_variance *= 1 - gains[0];
    track->object.score = object->score;
    track->unseen_microseconds = 0;
    track->is_matched = true;
    track->hit_count += track->hit_count < UINT8_MAX;
    update_box(track);
}

static int32_t compute_margin(const mcu_det_track *track)
{
    const bool is_new = track->hit_count == 1;
    const uint32_t step = is_new ? NEW_TRACK_MICROSECONDS_PER_MARGIN : MICROSECONDS_PER_MARGIN;
    const uint32_t margin = MARGIN_BASE + track->unseen_microseconds / step;
    const uint32_t max_margin = is_new ? NEW_TRACK_MAX_MARGIN : MAX_MARGIN;
    return (int32_t)(margin < max_margin ? margin : max_margin);
}

static inline mcu_det_rectangle expand_box(mcu_det_rectangle box, int32_t margin)
{
    const int32_t x_margin = ((box.x2 - box.x1) * margin) >> 8, y_margin = ((box.y2 - box.y1) * margin) >> 8;
    const mcu_det_rectangle expanded = {box.x1 - x_margin, box.y1 - y_margin, box.x2 + x_margin, box.y2 + y_margin};
    return expanded;
}

/* Store the best unused candidate of `track` in it, or set `best_iou` to 0 if there is none. */
static void find_best_candidate(mcu_det_track *track, const candidate_range *candidates)
{
    const int32_t margin = compute_margin(track);
    const mcu_det_rectangle track_box = expand_box(track->object.box, margin);
    float best_iou = candidates->min_iou;
    track->best_iou = 0;
    for (size_t index = candidates->first_index; index < candidates->end_index; index++) {
        const mcu_det_object *object = &candidates->objects[index];
        if (!candidates->is_used[index] && object->label == track->object.label) {
            const mcu_det_rectangle box = expand_box(object->box, margin);
            if (box.x1 < track_box.x2 && box.x2 > track_box.x1) { /* rejects most pairs with integer comparisons */
                const float iou = (float)mcu_det_compute_iou(track_box, box);
                if (iou > best_iou) {
                    track->best_iou = best_iou = iou;
                    track->best_index = (uint8_t)index;
                }
            }
        }
    }
}

/* Match the tracks of `group` by descending IoU. A track's `best_iou` is an upper bound, which is recomputed only when
 * the track is next in line and its candidate has been taken, so no cost matrix is stored. */
static void associate_tracks(mcu_det_tracker *tracker, track_group group, const candidate_range *candidates,
                             uint32_t elapsed_microseconds)
{
    mcu_det_track *const end = tracker->slots + tracker->slot_count;
    mcu_det_track *pending[MCU_DET_MAX_OBJECTS];
    size_t pending_count = 0;
    for (mcu_det_track *track = tracker->slots; track != end; track++) {
        if (track->hit_count && !track->is_matched && (group == TENTATIVE) == (track->object.track == 0) &&
            (group != RECENTLY_MATCHED || track->unseen_microseconds == elapsed_microseconds)) {
            find_best_candidate(track, candidates);
            pending[pending_count++] = track;
        }
    }
    while (pending_count) {
        mcu_det_track *best = pending[0];
        for (size_t index = 1; index < pending_count; index++) {
            best = pending[index]->best_iou > best->best_iou ? pending[index] : best;
        }
        if (best->best_iou == 0) {
            return;
        }
        if (candidates->is_used[best->best_index]) {
            find_best_candidate(best, candidates);
        } else {
            candidates->is_used[best->best_index] = true;
            correct_track(best, &candidates->objects[best->best_index]);
            best->best_iou = 0;
        }
    }
}

/* A track that was matched in the previous frame never times out, so any frame rate works. */
static void predict_tracks(mcu_det_tracker *tracker, uint32_t elapsed_microseconds, mcu_det_rectangle frame_box)
{
    for (mcu_det_track *track = tracker->slots; track != tracker->slots + tracker->slot_count; track++) {
        if (track->hit_count) {
            const bool was_matched = track->is_matched;
            const uint32_t timeout =
                track->object.track ? tracker->max_lost_microseconds : TENTATIVE_TIMEOUT_MICROSECONDS;
            predict_track(track, elapsed_microseconds);
            if ((!was_matched && track->unseen_microseconds > timeout) ||
                mcu_det_is_empty(mcu_det_intersect(track->object.box, frame_box))) {
                track->hit_count = 0;
            }
        }
    }
}

/* Free slots come first, then lost tracks from the longest unseen, then matched tracks from the lowest score. */
static int32_t get_retention_priority(const mcu_det_track *track)
{
    if (!track->hit_count) {
        return INT32_MIN;
    }
    return track->is_matched ? track->object.score + RETENTION_MARGIN : -(int32_t)track->unseen_microseconds;
}

static void start_track(mcu_det_tracker *tracker, const mcu_det_object *object)
{
    mcu_det_track *slot = tracker->slots;
    for (mcu_det_track *track = slot + 1; slot->hit_count && track != tracker->slots + tracker->slot_count; track++) {
        slot = get_retention_priority(track) < get_retention_priority(slot) ? track : slot;
    }
    const int32_t priority = get_retention_priority(slot);
    tracker->dropped_count += priority > 0;
    if (priority < object->score) {
        const mcu_det_rectangle box = object->box;
        *slot = (mcu_det_track){
            .x = {(box.x1 + box.x2) * 0.5, box.x2 - box.x1, 0},
            .y = {(box.y1 + box.y2) * 0.5, box.y2 - box.y1, 0},
            .position_variance = MEASUREMENT_VARIANCE,
            .velocity_variance = INITIAL_VELOCITY_VARIANCE,
            .object = {box, object->score, object->label, 0},
            .hit_count = 1,
            .is_matched = true,
        };
    }
}

void mcu_det_tracker_init(mcu_det_tracker *tracker, mcu_det_track *slots, size_t slot_count,
                          uint32_t max_lost_microseconds)
{
    memset(slots, 0, slot_count * sizeof *slots);
    *tracker = (mcu_det_tracker){slots, slot_count, max_lost_microseconds, 0, 0, true};
}

size_t mcu_det_tracker_update(mcu_det_tracker *tracker, const mcu_det_object *objects, size_t object_count,
                              float threshold, uint32_t elapsed_microseconds, mcu_det_rectangle frame_box,
                              mcu_det_object *tracked)
{
    const uint32_t min_strong_score = mcu_det_to_min_score(threshold);
    /* The first frame has no history that could confirm an object, so there the threshold alone decides. */
    const uint32_t min_start_score =
        min_strong_score + (tracker->is_first_frame ? 0 : (MCU_DET_SCORE_ONE - min_strong_score) / 8);
    bool is_used[MCU_DET_MAX_OBJECTS] = {false};
    size_t strong_count = 0, tracked_count = 0;
    while (strong_count < object_count && objects[strong_count].score >= min_strong_score) {
        strong_count++;
    }
    const candidate_range strong = {objects, is_used, 0, strong_count, STRONG_MIN_IOU};
    const candidate_range weak = {objects, is_used, strong_count, object_count, WEAK_MIN_IOU};
    if (elapsed_microseconds > MCU_DET_MAX_ELAPSED_MICROSECONDS) {
        elapsed_microseconds = MCU_DET_MAX_ELAPSED_MICROSECONDS;
    }

    predict_tracks(tracker, elapsed_microseconds, frame_box);
    associate_tracks(tracker, CONFIRMED, &strong, elapsed_microseconds);
    associate_tracks(tracker, RECENTLY_MATCHED, &weak, elapsed_microseconds);
    associate_tracks(tracker, TENTATIVE, &strong, elapsed_microseconds);
    for (size_t index = 0; index < strong_count; index++) {
        if (!is_used[index] && objects[index].score >= min_start_score) {
            start_track(tracker, &objects[index]);
        }
    }

    for (mcu_det_track *track = tracker->slots; track != tracker->slots + tracker->slot_count; track++) {
        if (!track->hit_count || !track->is_matched) {
            continue;
        }
        if (!track->object.track && (track->hit_count >= CONFIRMATION_HITS || tracker->is_first_frame)) {
            track->object.track = tracker->last_id = (uint16_t)(tracker->last_id % UINT16_MAX + 1);
        }
        tracked[tracked_count] = track->object;
        tracked[tracked_count].box = mcu_det_intersect(track->object.box, frame_box);
        tracked_count += track->object.track && !mcu_det_is_empty(tracked[tracked_count].box);
    }
    tracker->is_first_frame = false;
    mcu_det_sort_by_score(tracked, tracked_count);
    return tracked_count;
}
