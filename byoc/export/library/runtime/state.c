/* The tensors that a model carries from one run to the next, each on its own device.
 *
 * One that is not updated in place has a spare, which a run writes and then swaps in. One that
 * grows in place is dense but for its axis, whose extent in memory is its room.
 */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

typedef struct {
    void *address;
    int64_t nbytes;
} Memory;

typedef struct {
    Memory current, spare;
    int64_t room;
    int64_t shape[MAX_RANK];
} StateTensor;

struct byoc_state {
    byoc_state *next;
    byoc_model *model;
    bool is_claimed;
    StateTensor tensors[];
};

#define STATE_COUNT description.signature.state_count

static int set_claimed(byoc_state *state, bool is_claimed) {
    if (!state) return fail(BYOC_OPTION_ERROR, "state is null");
    pthread_mutex_lock(&state->model->lock);
    const bool is_taken = is_claimed && state->is_claimed;
    state->is_claimed = is_claimed;
    pthread_mutex_unlock(&state->model->lock);
    return is_taken ? fail(BYOC_RUN_ERROR, "the state is in use by another run") : 0;
}

/* The bytes of a tensor whose axis, if it has one, is `room` long in memory. */
static int64_t bytes_with(int64_t position, const int64_t *shape, int64_t room) {
    const byoc_port *type = &description.signature.states[position];
    int64_t extents[MAX_RANK];
    for (int32_t axis = 0; axis < type->ndim; axis++) {
        extents[axis] = axis == description.states[position].axis ? room : shape[axis];
    }
    return bytes_of(type->dtype, type->ndim, extents);
}

/* Copies a tensor to memory on the host that has another room. Only rows that fit are copied. */
static int restride(const byoc_state *state, int64_t position, char *target, int64_t room) {
    const StatePort *port = &description.states[position];
    const StateTensor *tensor = &state->tensors[position];
    const int64_t nbytes = bytes_with(position, tensor->shape, tensor->room);
    const char *source = tensor->current.address;
    void *staged = NULL;
    int status = 0;
    if (port->device != HOST) {
        status = allocate_on(state->model, HOST, nbytes, &staged);
        if (!status) status = download(state->model, port->device, staged, source, nbytes);
        source = staged;
    }
    if (!status && nbytes > 0) {
        int64_t runs = 1;
        for (int32_t axis = 0; axis < port->axis; axis++) runs *= tensor->shape[axis];
        const int64_t from = nbytes / runs, to = bytes_with(position, tensor->shape, room) / runs;
        for (int64_t i = 0; i < runs; i++) {
            memcpy(target + i * to, source + i * from, (size_t)(from < to ? from : to));
        }
    }
    free(staged);
    return status;
}

/* Makes `data`, on the host, a tensor's contents, and takes it over. A failure changes nothing. */
static int replace(byoc_state *state, int64_t position, Memory data) {
    const int32_t device = description.states[position].device;
    Memory *current = &state->tensors[position].current, new = data;
    if (device != HOST) {
        int status = allocate_on(state->model, device, data.nbytes, &new.address);
        if (!status) status = upload(state->model, device, new.address, data.address, data.nbytes);
        free(data.address);
        if (status) return free_on(state->model, device, new.address, status);
    }
    free_on(state->model, device, current->address, 0);
    *current = new;
    return 0;
}

/* Gives a tensor this shape, and contents from one of two sources, or else zeros. */
static int assign(byoc_state *state, int32_t position, const int64_t *shape,
    const byoc_tensor *given, const byoc_state *original) {
    const int32_t axis = description.states[position].axis;
    const int64_t room = axis == NONE ? 0 : shape[axis];
    Memory data = {NULL, bytes_with(position, shape, room)};
    int status = allocate_on(state->model, HOST, data.nbytes, &data.address);
    if (status) return status;
    if (original) status = restride(original, position, data.address, room);
    else if (given) copy_densely(data.address, given);
    else memset(data.address, 0, (size_t)data.nbytes);
    if (status) return free_on(state->model, HOST, data.address, status);
    if ((status = replace(state, position, data))) return status;
    StateTensor *tensor = &state->tensors[position];
    tensor->room = room;
    for (int32_t i = 0; i < description.signature.states[position].ndim; i++) {
        tensor->shape[i] = shape[i];
    }
    return 0;
}

static int assign_all(byoc_state *state, const byoc_tensor *initial, const byoc_state *original) {
    int status = 0;
    take_turn(state->model);
    for (int32_t i = 0; !status && i < STATE_COUNT; i++) {
        const StatePort *port = &description.states[i];
        const byoc_tensor *given = initial && !is_blank(&initial[i]) ? &initial[i] : NULL;
        const int64_t *shape = original ? original->tensors[i].shape : port->initial_shape;
        if (given) status = check_tensor(given, &description.signature.states[i], port->label);
        if (!status) status = assign(state, i, given ? given->shape : shape, given, original);
    }
    end_turn(state->model);
    return status;
}

static int create(byoc_model *model, const byoc_tensor *initial, const byoc_state *original,
    byoc_state **result) {
    if (!model || !result) return fail(BYOC_OPTION_ERROR, "%s is null", model ? "state" : "model");
    if (STATE_COUNT == 0) return fail(BYOC_OPTION_ERROR, "the model has no state");
    const size_t nbytes = sizeof(byoc_state) + (size_t)STATE_COUNT * sizeof(StateTensor);
    byoc_state *state = calloc(1, nbytes);
    if (!state) return fail_to_allocate((int64_t)nbytes);
    state->model = model;
    pthread_mutex_lock(&model->lock);
    state->next = model->states;
    model->states = state;
    pthread_mutex_unlock(&model->lock);
    const int status = assign_all(state, initial, original);
    if (status) model_state_free(state);
    else *result = state;
    return status;
}

int model_state_new(byoc_model *model, const byoc_tensor *initial, byoc_state **state) {
    if (state) *state = NULL;
    return create(model, initial, NULL, state);
}

int model_state_copy(byoc_state *state, byoc_state **copy) {
    if (copy) *copy = NULL;
    int status = set_claimed(state, true);
    if (status) return status;
    status = create(state->model, NULL, state, copy);
    set_claimed(state, false);
    return status;
}

int model_state_reset(byoc_state *state) {
    int status = set_claimed(state, true);
    if (status) return status;
    status = assign_all(state, NULL, NULL);
    set_claimed(state, false);
    return status;
}

const int64_t *model_state_shape(const byoc_state *state, int position) {
    return state && 0 <= position && position < STATE_COUNT ? state->tensors[position].shape : NULL;
}

int model_state_read(byoc_state *state, int position, byoc_tensor *tensor) {
    if (!tensor) return fail(BYOC_OPTION_ERROR, "tensor is null");
    if (position < 0 || position >= STATE_COUNT) {
        return fail(BYOC_OPTION_ERROR, "the model has no state at position %d", position);
    }
    const StatePort *port = &description.states[position];
    int status = check_writable(tensor, &description.signature.states[position], port->label);
    if (status || (status = set_claimed(state, true))) return status;
    if (!(status = check_shape(tensor, state->tensors[position].shape, port->label))) {
        const int64_t room = port->axis == NONE ? 0 : tensor->shape[port->axis];
        take_turn(state->model);
        status = restride(state, position, start_of(tensor), room);
        end_turn(state->model);
    }
    set_claimed(state, false);
    return status;
}

void model_state_free(byoc_state *state) {
    if (!state) return;
    byoc_model *model = state->model;
    pthread_mutex_lock(&model->lock);
    byoc_state **link = &model->states;
    while (*link != state) link = &(*link)->next;
    *link = state->next;
    pthread_mutex_unlock(&model->lock);
    take_turn(model);
    for (int32_t i = 0; i < STATE_COUNT; i++) {
        free_on(model, description.states[i].device, state->tensors[i].current.address, 0);
        free_on(model, description.states[i].device, state->tensors[i].spare.address, 0);
    }
    end_turn(model);
    free(state);
}

int claim_state(byoc_model *model, byoc_state *state, int64_t *frame) {
    if (!state) return STATE_COUNT ? fail(BYOC_INPUT_ERROR, "the model needs a state") : 0;
    if (state->model != model) return fail(BYOC_INPUT_ERROR, "the state is another model's");
    const int status = set_claimed(state, true);
    for (int32_t i = 0; !status && i < STATE_COUNT; i++) {
        const StatePort *port = &description.states[i];
        const StateTensor *tensor = &state->tensors[i];
        const size_t shape_bytes = (size_t)description.signature.states[i].ndim * sizeof *frame;
        frame[port->input_slot] = (intptr_t)tensor->current.address;
        memcpy(&frame[port->input_slot + 1], tensor->shape, shape_bytes);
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

int make_room(byoc_state *state, int64_t position, int64_t length, int64_t *frame) {
    StateTensor *tensor = &state->tensors[position];
    const int64_t room = length > 2 * tensor->room ? length : 2 * tensor->room;
    Memory data = {NULL, bytes_with(position, tensor->shape, room)};
    int status = allocate_on(state->model, HOST, data.nbytes, &data.address);
    if (!status) status = restride(state, position, data.address, room);
    if (status) return free_on(state->model, HOST, data.address, status);
    if ((status = replace(state, position, data))) return status;
    frame[description.states[position].input_slot] = (intptr_t)tensor->current.address;
    frame[description.states[position].room_slot] = tensor->room = room;
    return 0;
}

void finish_state(byoc_state *state, const int64_t *frame, bool has_succeeded) {
    for (int32_t i = 0; has_succeeded && i < STATE_COUNT; i++) {
        const StatePort *port = &description.states[i];
        StateTensor *tensor = &state->tensors[i];
        const size_t shape_bytes = (size_t)description.signature.states[i].ndim * sizeof *frame;
        memcpy(tensor->shape, &frame[port->output_slot + 1], shape_bytes);
        if (port->is_in_place) continue;
        const Memory old = tensor->current;
        tensor->current = tensor->spare;
        tensor->spare = old;
    }
    set_claimed(state, false);
}
