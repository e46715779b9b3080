/* The tensors that a model carries from one run to the next, each on its own device.
 *
 * One that is not updated in place has a spare, which a run writes and then swaps in. One that
 * grows in place is dense but for its axis, whose extent in memory is its room. A blank one stands
 * for zeros, and has no memory until a run decides its shape.
 */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

#define STATE_COUNT description.signature.state_count

typedef struct {
    void *address;
    int64_t nbytes;
} Memory;

typedef struct {
    Memory current, spare;
    bool is_blank;
    int64_t room;
    int64_t shape[MAX_RANK];
} StateTensor;

struct byoc_state {
    byoc_state *next;
    byoc_model *model;
    pthread_mutex_t lock;
    StateTensor tensors[];
};

static void lock_state(byoc_state *state) {
    pthread_mutex_lock(&state->lock);
    take_turn(state->model);
}

static void unlock_state(byoc_state *state) {
    end_turn(state->model);
    pthread_mutex_unlock(&state->lock);
}

static void copy_shape(int64_t position, int64_t *target, const int64_t *source) {
    for (int32_t i = 0; i < description.signature.states[position].ndim; i++) target[i] = source[i];
}

static int64_t length_of(int64_t position, const int64_t *shape) {
    const int32_t axis = description.states[position].axis;
    return axis == NONE ? 0 : shape[axis];
}

/* The bytes of a tensor whose axis, if it has one, is `room` long in memory. */
static int64_t bytes_with(int64_t position, const int64_t *shape, int64_t room) {
    const byoc_port *type = &description.signature.states[position];
    int64_t extents[MAX_RANK];
    copy_shape(position, extents, shape);
    const int32_t axis = description.states[position].axis;
    if (axis != NONE) extents[axis] = room;
    return bytes_of(type->dtype, type->ndim, extents);
}

/* The rows in which a tensor is copied to memory that has another room. */
static byoc_rows rows_of(const byoc_state *state, int64_t position, int64_t room) {
    const StateTensor *tensor = &state->tensors[position];
    const int64_t used = bytes_with(position, tensor->shape, length_of(position, tensor->shape));
    if (used == 0) return (byoc_rows){0};
    int64_t runs = 1;
    for (int32_t i = 0; i < description.states[position].axis; i++) runs *= tensor->shape[i];
    return (byoc_rows){used / runs, runs, bytes_with(position, tensor->shape, room) / runs,
        bytes_with(position, tensor->shape, tensor->room) / runs};
}

/* Copies a tensor to memory on the host that has another room. */
static int restride(const byoc_state *state, int64_t position, char *target, int64_t room) {
    const int32_t device = description.states[position].device;
    const byoc_rows rows = rows_of(state, position, room);
    const int64_t nbytes = rows.number * rows.source_pitch;
    const char *source = state->tensors[position].current.address;
    void *staged = NULL;
    int status = 0;
    if (device != HOST && nbytes > 0) {
        status = allocate_on(state->model, HOST, nbytes, &staged);
        if (!status) status = download(state->model, device, staged, source, nbytes);
        source = staged;
    }
    for (int64_t i = 0; !status && i < rows.number; i++) {
        memcpy(target + i * rows.target_pitch, source + i * rows.source_pitch, (size_t)rows.nbytes);
    }
    free(staged);
    return status;
}

/* Fills memory on a tensor's device, by way of the host unless that can copy within itself. */
static int initialise(const byoc_state *state, int64_t position, void *address, int64_t room,
    const byoc_state *original, const byoc_tensor *given) {
    const byoc_model *model = state->model;
    const int32_t device = description.states[position].device;
    if (original && model->drivers[device].copy) {
        const void *source = original->tensors[position].current.address;
        return copy_on(model, device, address, source, rows_of(original, position, room));
    }
    const int64_t nbytes = bytes_with(position, state->tensors[position].shape, room);
    void *on_host = address;
    int status = device == HOST ? 0 : allocate_on(model, HOST, nbytes, &on_host);
    if (status) return status;
    if (original) status = restride(original, position, on_host, room);
    else if (given) copy_densely(on_host, given);
    else memset(on_host, 0, (size_t)nbytes);
    if (device == HOST) return status;
    if (!status) status = upload(model, device, address, on_host, nbytes);
    free(on_host);
    return status;
}

/* Moves a tensor to new memory with this room. Its contents come from `original`'s, or else from
 * `given`, or else are zeros. A failure changes nothing. */
static int store(byoc_state *state, int64_t position, int64_t room, const byoc_state *original,
    const byoc_tensor *given) {
    const byoc_model *model = state->model;
    const int32_t device = description.states[position].device;
    StateTensor *tensor = &state->tensors[position];
    const int64_t nbytes = bytes_with(position, tensor->shape, room);
    void *address;
    int status = allocate_on(model, device, nbytes, &address);
    if (!status) status = initialise(state, position, address, room, original, given);
    if (status) return free_on(model, device, address, status);
    free_on(model, device, tensor->current.address, 0);
    tensor->current = (Memory){address, nbytes};
    tensor->room = room;
    return 0;
}

static int make_blank(byoc_state *state, int32_t position, int earlier) {
    const StatePort *port = &description.states[position];
    StateTensor *tensor = &state->tensors[position];
    earlier = free_on(state->model, port->device, tensor->current.address, earlier);
    earlier = free_on(state->model, port->device, tensor->spare.address, earlier);
    *tensor = (StateTensor){.is_blank = true};
    copy_shape(position, tensor->shape, port->initial_shape);
    return earlier;
}

/* Fills one tensor of a new state. */
static int fill(
    byoc_state *state, int32_t i, const byoc_state *original, const byoc_tensor *given) {
    StateTensor *tensor = &state->tensors[i];
    if (original ? original->tensors[i].is_blank : !given || is_blank(given)) return 0;
    const char *label = description.states[i].label;
    const int status = given ? check_tensor(given, &description.signature.states[i], label) : 0;
    if (status) return status;
    tensor->is_blank = false;
    copy_shape(i, tensor->shape, given ? given->shape : original->tensors[i].shape);
    const int64_t room = given ? length_of(i, tensor->shape) : original->tensors[i].room;
    return store(state, i, room, original, given);
}

/* Makes a state. The caller has taken its turn. */
static int create(byoc_model *model, const byoc_state *original, const byoc_tensor *initial,
    byoc_state **result) {
    const size_t nbytes = sizeof(byoc_state) + (size_t)STATE_COUNT * sizeof(StateTensor);
    byoc_state *state = calloc(1, nbytes);
    if (!state) return fail_to_allocate((int64_t)nbytes);
    state->model = model;
    int status = 0;
    for (int32_t i = 0; i < STATE_COUNT; i++) {
        make_blank(state, i, 0);
        if (!status) status = fill(state, i, original, initial ? &initial[i] : NULL);
    }
    if (status) {
        for (int32_t i = 0; i < STATE_COUNT; i++) make_blank(state, i, status);
        free(state);
        return status;
    }
    pthread_mutex_init(&state->lock, NULL);
    pthread_mutex_lock(&model->lock);
    state->next = model->states;
    *result = model->states = state;
    pthread_mutex_unlock(&model->lock);
    return 0;
}

int model_state_new(byoc_model *model, const byoc_tensor *initial, byoc_state **state) {
    if (state) *state = NULL;
    if (!model || !state) return fail(BYOC_OPTION_ERROR, "%s is null", model ? "state" : "model");
    take_turn(model);
    const int status = create(model, NULL, initial, state);
    end_turn(model);
    return status;
}

int model_state_copy(byoc_state *state, byoc_state **copy) {
    if (copy) *copy = NULL;
    if (!state || !copy) return fail(BYOC_OPTION_ERROR, "%s is null", state ? "copy" : "state");
    lock_state(state);
    const int status = create(state->model, state, NULL, copy);
    unlock_state(state);
    return status;
}

int model_state_reset(byoc_state *state) {
    if (!state) return fail(BYOC_OPTION_ERROR, "state is null");
    int status = 0;
    lock_state(state);
    for (int32_t i = 0; i < STATE_COUNT; i++) status = make_blank(state, i, status);
    unlock_state(state);
    return status;
}

const int64_t *model_state_shape(const byoc_state *state, int position) {
    return state && 0 <= position && position < STATE_COUNT ? state->tensors[position].shape : NULL;
}

int model_state_read(byoc_state *state, int position, byoc_tensor *target) {
    if (!state || !target) return fail(BYOC_OPTION_ERROR, "%s is null", state ? "tensor" : "state");
    if (position < 0 || position >= STATE_COUNT) {
        return fail(BYOC_OPTION_ERROR, "the model has no state at position %d", position);
    }
    const StateTensor *tensor = &state->tensors[position];
    const char *label = description.states[position].label;
    lock_state(state);
    int status = check_dense(target, &description.signature.states[position], label);
    if (!status) status = check_shape(target, tensor->shape, label);
    if (!status && tensor->is_blank) {
        memset(start_of(target), 0, (size_t)byoc_bytes(target));
    } else if (!status) {
        status = restride(state, position, start_of(target), length_of(position, tensor->shape));
    }
    unlock_state(state);
    return status;
}

void model_state_free(byoc_state *state) {
    if (!state) return;
    model_state_reset(state);
    pthread_mutex_lock(&state->model->lock);
    byoc_state **link = &state->model->states;
    while (*link != state) link = &(*link)->next;
    *link = state->next;
    pthread_mutex_unlock(&state->model->lock);
    pthread_mutex_destroy(&state->lock);
    free(state);
}

int begin_run(byoc_model *model, byoc_state *state) {
    if (!state && STATE_COUNT) return fail(BYOC_INPUT_ERROR, "a run needs a state, and has none");
    if (state && state->model != model) {
        return fail(BYOC_INPUT_ERROR, "the state belongs to another model");
    }
    if (state) lock_state(state);
    else take_turn(model);
    return 0;
}

void end_run(byoc_model *model, byoc_state *state) {
    if (state) unlock_state(state);
    else end_turn(model);
}

int bind_state(byoc_state *state, int64_t *frame) {
    int status = 0;
    for (int32_t i = 0; !status && i < STATE_COUNT; i++) {
        const StatePort *port = &description.states[i];
        StateTensor *tensor = &state->tensors[i];
        if (tensor->is_blank) {
            for (int32_t axis = 0; axis < description.signature.states[i].ndim; axis++) {
                if (port->like[axis] != NONE) tensor->shape[axis] = frame[port->like[axis]];
            }
            status = store(state, i, length_of(i, tensor->shape), NULL, NULL);
        }
        frame[port->input_slot] = (intptr_t)tensor->current.address;
        copy_shape(i, &frame[port->input_slot + 1], tensor->shape);
        frame[port->output_slot] = 0;
        if (port->axis != NONE) frame[port->room_slot] = tensor->room;
    }
    return status;
}

int spare_state(byoc_state *state, int64_t position, int64_t *frame) {
    const int32_t device = description.states[position].device;
    const byoc_port *type = &description.signature.states[position];
    int64_t *port = &frame[description.states[position].output_slot];
    Memory *spare = &state->tensors[position].spare;
    int64_t nbytes = bytes_of(type->dtype, type->ndim, port + 1);
    int status = 0;
    if (!spare->address || spare->nbytes < nbytes) {
        if (nbytes < spare->nbytes + spare->nbytes / 2) nbytes = spare->nbytes + spare->nbytes / 2;
        status = free_on(state->model, device, spare->address, 0);
        *spare = (Memory){NULL, 0};
        if (!status) status = allocate_on(state->model, device, nbytes, &spare->address);
        if (!status) spare->nbytes = nbytes;
    }
    *port = (intptr_t)spare->address;
    return status;
}

int make_room(byoc_state *state, int64_t position, int64_t room, int64_t *frame) {
    const int status = store(state, position, room, state, NULL);
    const StateTensor *tensor = &state->tensors[position];
    frame[description.states[position].input_slot] = (intptr_t)tensor->current.address;
    frame[description.states[position].room_slot] = tensor->room;
    return status;
}

void settle_state(byoc_state *state, const int64_t *frame, int status) {
    for (int32_t i = 0; i < STATE_COUNT; i++) {
        const StatePort *port = &description.states[i];
        StateTensor *tensor = &state->tensors[i];
        if (status) {
            if (tensor->is_blank) make_blank(state, i, status);
            continue;
        }
        tensor->is_blank = false;
        copy_shape(i, tensor->shape, &frame[port->output_slot + 1]);
        if (port->is_in_place) continue;
        const Memory old = tensor->current;
        tensor->current = tensor->spare;
        tensor->spare = old;
    }
}
