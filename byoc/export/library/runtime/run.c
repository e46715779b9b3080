/* One run: filling in a frame's ports, serving the compiled Program, and handing out outputs. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

/* A tensor that the library allocated: an output, or the dense copy of an input. */
struct Loan {
    Loan *next;
    int32_t output; /* Its position, or NONE. */
    char *data;
    int64_t shape[];
};

/* The machine's slots, which keep their memory between runs, and the run in progress. */
struct Frame {
    Frame *next;
    byoc_model *model;
    const byoc_tensor *inputs, *outputs;
    byoc_state *state;
    Loan *loans;
    int64_t open_device;
    int service_status;
    uint64_t entropy, run_number;
    int64_t slots[];
};

static void free_loans(Loan *loan) {
    while (loan) {
        Loan *next = loan->next;
        free(loan);
        loan = next;
    }
}

/* Allocates the tensor whose extents are in a port, and puts its address there. */
static int lend(Frame *frame, const byoc_port *type, int64_t *port, int32_t output) {
    const int64_t nbytes = bytes_of(type->dtype, type->ndim, port + 1);
    const size_t shape_bytes = (size_t)type->ndim * sizeof *port;
    Loan *loan = malloc(sizeof *loan + shape_bytes + ALIGNMENT + (size_t)nbytes);
    if (!loan) return fail_to_allocate(nbytes);
    char *end = mempcpy(loan->shape, port + 1, shape_bytes);
    loan->data = end + -(uintptr_t)end % ALIGNMENT;
    loan->output = output;
    loan->next = frame->loans;
    frame->loans = loan;
    *port = (intptr_t)loan->data;
    return 0;
}

static int grow(Frame *frame, int64_t device, int64_t *cell, int64_t nbytes, int64_t kept) {
    void *old = (void *)cell[0], *new = NULL;
    if (device == HOST && nbytes < cell[1] + cell[1] / 2) nbytes = cell[1] + cell[1] / 2;
    int status = 0;
    if (kept == 0) { /* the old and the new need not fit together */
        status = free_on(frame->model, device, old, 0);
        cell[0] = 0;
        cell[1] = device == HOST ? -1 : 0; /* as in a new frame */
    }
    if (!status) status = allocate_on(frame->model, device, nbytes, &new);
    if (status) return status;
    if (kept > 0) {
        memcpy(new, old, (size_t)kept);
        free(old);
    }
    cell[0] = (intptr_t)new;
    cell[1] = nbytes;
    return 0;
}

static int provide_output(Frame *frame, int32_t role) {
    if (role < 0) return spare_state(frame->state, ~role, frame->slots);
    const byoc_tensor *given = &frame->outputs[role];
    int64_t *port = &frame->slots[description.outputs[role].slot];
    if (is_blank(given)) return lend(frame, &description.signature.outputs[role], port, role);
    *port = (intptr_t)start_of(given);
    return check_shape(given, port + 1, description.outputs[role].label);
}

/* Whether an address is that of one of the caller's tensors on a device. */
static bool is_resident(
    const Frame *frame, int64_t device, int64_t address, const byoc_tensor *tensors, int count) {
    for (int i = 0; i < count; i++) {
        const byoc_tensor *each = &tensors[i];
        if (is_on(frame->model, device, each) && start_of(each) == (char *)address) return true;
    }
    return false;
}

/* An upload or a download. One of a tensor that is on the device already stays there. */
static int transfer(const Frame *frame, const int64_t *a) {
    const byoc_signature *signature = &description.signature;
    void *to = (void *)a[2], *from = (void *)a[3];
    const bool is_upload = a[0] == SERVICE_UPLOAD;
    if (is_upload ? is_resident(frame, a[1], a[3], frame->inputs, signature->input_count)
                  : is_resident(frame, a[1], a[2], frame->outputs, signature->output_count)) {
        return copy_on(frame->model, a[1], to, from, (byoc_rows){a[4], 1, 0, 0});
    }
    return (is_upload ? upload : download)(frame->model, a[1], to, from, a[4]);
}

static int perform(Frame *frame, const int64_t *a) {
    const byoc_model *model = frame->model;
    switch ((enum Service)a[0]) {
    case SERVICE_GROW: return grow(frame, a[1], &frame->slots[a[2]], a[3], a[4]);
    case SERVICE_OUTPUT: return provide_output(frame, description.output_roles[a[1]]);
    case SERVICE_UPLOAD:
    case SERVICE_DOWNLOAD: return transfer(frame, a);
    case SERVICE_COPY: {
        const byoc_rows rows = {a[4], a[5], a[6], a[7]};
        return copy_on(model, a[1], (void *)a[2], (void *)a[3], rows);
    }
    case SERVICE_OPEN: {
        const int status = call_hook(model, a[1], OPEN, 0);
        if (!status) frame->open_device = a[1];
        return status;
    }
    case SERVICE_CLOSE: frame->open_device = HOST; return call_hook(model, a[1], CLOSE, 0);
    case SERVICE_POLL: frame->slots[a[1]] = INT32_MAX; return 0;
    case SERVICE_MAKE_ROOM: return make_room(frame->state, a[1], a[2], frame->slots);
    }
    return fail(BYOC_RUN_ERROR, "the program asks for the unknown service %d", (int)a[0]);
}

/* Callee 0. Its context is its frame. */
static int32_t serve(void **buffers, const int64_t *dims, byoc_context *context) {
    (void)buffers;
    Frame *frame = (Frame *)context;
    return frame->service_status = perform(frame, dims);
}

static Frame *take_frame(byoc_model *model) {
    pthread_mutex_lock(&model->lock);
    Frame *frame = model->idle_frames;
    if (frame) model->idle_frames = frame->next;
    const uint64_t run_number = model->runs++;
    pthread_mutex_unlock(&model->lock);
    if (!frame) {
        if (!(frame = calloc(1, sizeof *frame + (size_t)description.frame.nbytes))) return NULL;
        memcpy(frame->slots, model->frame, (size_t)description.frame.nbytes);
        frame->model = model;
        frame->slots[description.callees_slot] = (intptr_t)serve;
        frame->slots[description.callees_slot + 1] = (intptr_t)frame;
    }
    frame->run_number = run_number;
    return frame;
}

/* Ends a run. The outputs that it allocated go to the caller if `outputs` is not null. */
static void return_frame(Frame *frame, byoc_tensor *outputs) {
    byoc_model *model = frame->model;
    Loan *unwanted = NULL;
    pthread_mutex_lock(&model->lock);
    while (frame->loans) {
        Loan *loan = frame->loans, **list = &unwanted;
        frame->loans = loan->next;
        if (outputs && loan->output != NONE) {
            const byoc_port *type = &description.signature.outputs[loan->output];
            outputs[loan->output] = (byoc_tensor){
                loan->data, {BYOC_CPU, 0}, type->ndim, type->dtype, loan->shape, NULL, 0};
            list = &model->loans;
        }
        loan->next = *list;
        *list = loan;
    }
    frame->next = model->idle_frames;
    model->idle_frames = frame;
    pthread_mutex_unlock(&model->lock);
    free_loans(unwanted);
}

/* A tensor as the checks are to see it: on the CPU, if it is on the device that its port allows. */
static byoc_tensor admitted(const Frame *frame, const Port *port, byoc_tensor tensor) {
    if (is_on(frame->model, port->device, &tensor)) tensor.device.device_type = BYOC_CPU;
    return tensor;
}

static int bind_input(Frame *frame, int32_t position, byoc_tensor tensor) {
    const Port *input = &description.inputs[position];
    const byoc_port *type = &description.signature.inputs[position];
    if (is_blank(&tensor) && input->fallback) tensor = mapped(frame->model, input->fallback);
    const bool must_be_dense = is_on(frame->model, input->device, &tensor);
    tensor = admitted(frame, input, tensor);
    int status = (must_be_dense ? check_dense : check_tensor)(&tensor, type, input->label);
    if (status) return status;
    int64_t *port = &frame->slots[input->slot];
    port[0] = (intptr_t)start_of(&tensor);
    for (int32_t axis = 0; axis < tensor.ndim; axis++) port[1 + axis] = tensor.shape[axis];
    if (is_dense(&tensor)) return 0;
    if (!(status = lend(frame, type, port, NONE))) copy_densely((char *)port[0], &tensor);
    return status;
}

static int bind_hidden_inputs(Frame *frame) {
    if (description.run_number_slot != NONE) {
        frame->slots[description.run_number_slot] = (intptr_t)&frame->run_number;
    }
    if (description.entropy_slot == NONE) return 0;
    frame->slots[description.entropy_slot] = (intptr_t)&frame->entropy;
    if (getentropy(&frame->entropy, sizeof frame->entropy) == 0) return 0;
    return fail(BYOC_RUN_ERROR, "cannot draw a random seed: %s", strerror(errno));
}

/* Checks the caller's memory for an output, as far as can be before its shape is known. */
static int bind_output(Frame *frame, int32_t position, const byoc_tensor *inputs) {
    const byoc_signature *signature = &description.signature;
    const byoc_tensor *tensor = &frame->outputs[position];
    const char *label = description.outputs[position].label, *other = NULL;
    frame->slots[description.outputs[position].slot] = 0;
    if (is_blank(tensor)) return 0;
    const byoc_tensor checked = admitted(frame, &description.outputs[position], *tensor);
    const int status = check_dense(&checked, &signature->outputs[position], label);
    if (status) return status;
    for (int32_t i = 0; i < signature->input_count; i++) {
        if (overlap(tensor, &inputs[i])) other = description.inputs[i].label;
    }
    for (int32_t i = 0; i < position; i++) {
        if (overlap(tensor, &frame->outputs[i])) other = description.outputs[i].label;
    }
    return other ? fail(BYOC_INPUT_ERROR, "%s overlaps %s", label, other) : 0;
}

static int call_machine(Frame *frame, int64_t entry) {
    void *buffers[] = {(void *)ROWS(frame->model, code, int32_t), frame->slots};
    frame->slots[SLOT_ENTRY] = entry;
    frame->service_status = 0;
    description.machine(buffers, NULL, NULL);
    return frame->slots[SLOT_FAILURE] || frame->slots[SLOT_STATUS];
}

static int explain(const Frame *frame) {
    if (frame->service_status) return frame->service_status; /* it has set the message */
    if (frame->slots[SLOT_FAILURE]) return explain_check(frame->model, frame->slots);
    return explain_kernel(frame->model, frame->slots);
}

/* Runs the Program with the devices switched on. They are switched off whatever happens. */
static int execute(Frame *frame) {
    const byoc_model *model = frame->model;
    int status = 0, active = 0;
    while (!status && active < description.device_count - 1) {
        status = call_hook(model, active + 1, ACTIVATE, 0);
        active += !status;
    }
    if (!status && call_machine(frame, 0)) {
        status = explain(frame);
        if (frame->open_device != HOST) call_hook(model, frame->open_device, CLOSE, status);
        frame->open_device = HOST;
    }
    for (; active > HOST; active--) status = call_hook(model, active, DEACTIVATE, status);
    return status;
}

static int bind_and_execute(Frame *frame, const byoc_tensor *inputs) {
    const byoc_signature *signature = &description.signature;
    int status = bind_hidden_inputs(frame);
    for (int32_t i = 0; !status && i < signature->input_count; i++) {
        status = bind_input(frame, i, inputs[i]);
    }
    for (int32_t i = 0; !status && i < signature->output_count; i++) {
        status = bind_output(frame, i, inputs);
    }
    if (status) return status;
    int64_t *undo = description.undo_slot ? &frame->slots[description.undo_slot] : &(int64_t){0};
    *undo = 0;
    status = bind_state(frame->state, frame->slots);
    if (!status) status = execute(frame);
    if (status && *undo) call_machine(frame, *undo);
    settle_state(frame->state, frame->slots, status);
    return status;
}

int model_run(
    byoc_model *model, const byoc_tensor *inputs, byoc_tensor *outputs, byoc_state *state) {
    if (!model) return fail(BYOC_OPTION_ERROR, "model is null");
    const byoc_signature *signature = &description.signature;
    if (!inputs && signature->input_count) return fail(BYOC_OPTION_ERROR, "inputs is null");
    if (!outputs && signature->output_count) return fail(BYOC_OPTION_ERROR, "outputs is null");
    int status = begin_run(model, state);
    if (status) return status;
    Frame *frame = take_frame(model);
    if (frame) {
        frame->inputs = inputs;
        frame->outputs = outputs;
        frame->state = state;
        status = bind_and_execute(frame, inputs);
        return_frame(frame, status ? NULL : outputs);
    } else {
        status = fail_to_allocate(description.frame.nbytes);
    }
    end_run(model, state);
    return status;
}

void model_release(byoc_model *model, byoc_tensor *outputs) {
    for (int32_t i = 0; model && outputs && i < description.signature.output_count; i++) {
        pthread_mutex_lock(&model->lock);
        Loan **link = &model->loans;
        while (*link && (*link)->shape != outputs[i].shape) link = &(*link)->next;
        Loan *loan = *link;
        if (loan) *link = loan->next;
        pthread_mutex_unlock(&model->lock);
        if (loan) memset(&outputs[i], 0, sizeof outputs[i]);
        free(loan);
    }
}

/* Frees every frame with the memory of its cells, and every output that was not released. */
int free_run_memory(byoc_model *model, int status) {
    while (model->idle_frames) {
        Frame *frame = model->idle_frames;
        for (int64_t i = 0; i < ROW_COUNT(cells, CellRow); i++) {
            const CellRow cell = ROWS(model, cells, CellRow)[i];
            status = free_on(model, cell.device, (void *)frame->slots[cell.slot], status);
        }
        model->idle_frames = frame->next;
        free(frame);
    }
    free_loans(model->loans);
    return status;
}
