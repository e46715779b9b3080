/* Opening and closing a model. Closing undoes whatever part of opening has happened. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* Held around code that is not re-entrant. All the library's models share that code's data. */
static pthread_mutex_t serial = PTHREAD_MUTEX_INITIALIZER;

const byoc_signature *model_signature(void) { return &description.signature; }

/* Allocates a zeroed array, unless something has failed already. */
static void *array(int64_t count, size_t size, int *status) {
    void *memory = *status ? NULL : calloc((size_t)count + 1, size);
    if (!memory && !*status) *status = fail_to_allocate(count * (int64_t)size);
    return memory;
}

static int start_devices(byoc_model *model) {
    int status = 0;
    model->drivers = array(description.device_count, sizeof *model->drivers, &status);
    while (!status && model->started_devices < description.device_count - 1) {
        status = start_device(model, model->started_devices + 1);
        model->started_devices += !status;
    }
    return status;
}

static bool repeats(const ConstantRow *rows, int64_t i) {
    return i > 0 && memcmp(&rows[i], &rows[i - 1], offsetof(ConstantRow, slot)) == 0;
}

/* Puts each constant's address in the frame, and uploads those of devices. */
static int bind_constants(byoc_model *model) {
    const ConstantRow *rows = ROWS(model, constants, ConstantRow);
    void *address = NULL;
    int status = 0;
    for (int64_t i = 0; !status && i < ROW_COUNT(constants, ConstantRow); i++) {
        const ConstantRow row = rows[i];
        const char *data = model->weights + row.data.offset;
        if (row.device == HOST) {
            address = (void *)data;
        } else if (!repeats(rows, i)) {
            status = allocate_on(model, row.device, row.data.nbytes, &address);
            if (!status) status = upload(model, row.device, address, data, row.data.nbytes);
        }
        model->frame[row.slot] = (intptr_t)address;
    }
    return status;
}

static int free_constants(byoc_model *model, int status) {
    for (int64_t i = 0; model->frame && i < ROW_COUNT(constants, ConstantRow); i++) {
        const ConstantRow *rows = ROWS(model, constants, ConstantRow);
        if (rows[i].device == HOST || repeats(rows, i)) continue;
        status = free_on(model, rows[i].device, (void *)model->frame[rows[i].slot], status);
    }
    return status;
}

/* Hands a module its bytes and its named constants, and gets its kernels. */
static int load_module(byoc_model *model, int32_t position, int threads) {
    const ModuleEntry *entry = &description.modules[position];
    byoc_module *module = &model->modules[position];
    int status = 0;
    byoc_constant *constants = array(entry->constant_count, sizeof *constants, &status);
    *module = (byoc_module){
        .data = model->weights + entry->data.offset,
        .nbytes = entry->data.nbytes,
        .constants = constants,
        .symbols = entry->symbols,
        .constant_count = entry->constant_count,
        .symbol_count = entry->symbol_count,
        .threads = threads,
        .device = model->drivers[entry->device].device.handle,
        .kernels = array(entry->symbol_count, sizeof *module->kernels, &status),
        .launcher = entry->launcher,
    };
    if (status) return status;
    for (int32_t i = 0; i < entry->constant_count; i++) {
        constants[i].name = entry->constants[i].name;
        constants[i].tensor = mapped(model, &entry->constants[i]);
    }
    pthread_mutex_lock(&serial);
    status = entry->entry(module);
    pthread_mutex_unlock(&serial);
    if (status) {
        fail(BYOC_ARTIFACT_ERROR, "the runtime '%s' failed while loading ", entry->runtime);
        for (int32_t i = 0; i < entry->symbol_count; i++) say(i ? ", %s" : "%s", entry->symbols[i]);
        if (*module->error) say(": %.*s", (int)sizeof module->error, module->error);
        else say(": status %d", status);
        return BYOC_ARTIFACT_ERROR;
    }
    for (int32_t i = 0; i < entry->symbol_count; i++) {
        if (module->kernels[i]) continue;
        return fail(BYOC_ARTIFACT_ERROR, "the runtime '%s' gave no kernel for '%s'", entry->runtime,
            entry->symbols[i]);
    }
    return 0;
}

static void close_module(byoc_module *module) {
    pthread_mutex_lock(&serial);
    if (module->close) module->close(module->state);
    pthread_mutex_unlock(&serial);
    free((void *)module->constants);
    free(module->kernels);
}

/* Puts each kernel in the frame, with a context and perhaps a mutex. */
static void bind_callees(byoc_model *model, const byoc_context *shared) {
    model->frame[SLOT_LOCK] = (intptr_t)pthread_mutex_lock;
    model->frame[SLOT_UNLOCK] = (intptr_t)pthread_mutex_unlock;
    for (int64_t i = 0; i < ROW_COUNT(callees, CalleeRow); i++) {
        const CalleeRow row = ROWS(model, callees, CalleeRow)[i];
        const byoc_module *module = row.module == NONE ? NULL : &model->modules[row.module];
        byoc_context *context = &model->contexts[i];
        *context = *shared;
        context->device = model->drivers[row.device].device.handle;
        context->module = module ? module->state : NULL;
        int64_t *callee = &model->frame[description.callees_slot + (i + 1) * CALLEE_SLOTS];
        callee[0] = (intptr_t)(module ? module->kernels : description.kernels)[row.position];
        callee[1] = (intptr_t)context;
        callee[2] = row.is_reentrant ? 0 : (intptr_t)&serial;
    }
}

static int load(byoc_model *model, const char *path, int threads) {
    byoc_context shared = {.version = CONTEXT_VERSION};
    int status = map_weights(path, &model->weights);
    if (!status) status = start_workers(threads, &model->workers, &shared);
    if (!status) status = start_devices(model);
    model->contexts = array(ROW_COUNT(callees, CalleeRow), sizeof *model->contexts, &status);
    model->modules = array(description.module_count, sizeof *model->modules, &status);
    model->frame = array(description.frame.nbytes, 1, &status);
    if (status) return status;
    memcpy(model->frame, ROWS(model, frame, int64_t), (size_t)description.frame.nbytes);
    status = bind_constants(model);
    for (int32_t i = 0; !status && i < description.module_count; i++) {
        status = load_module(model, i, threads);
    }
    if (!status) bind_callees(model, &shared);
    return status;
}

/* Frees a model. If `status` is a failure, no later one replaces its message. */
static int unload(byoc_model *model, int status) {
    while (model->states) model_state_free(model->states);
    status = free_run_memory(model, status);
    for (int32_t i = description.module_count; model->modules && i-- > 0;) {
        close_module(&model->modules[i]);
    }
    status = free_constants(model, status);
    for (int32_t device = model->started_devices; device > HOST; device--) {
        status = call_hook(model, device, RELEASE, call_hook(model, device, SYNCHRONISE, status));
    }
    stop_workers(model->workers);
    unmap_weights(model->weights);
    pthread_mutex_destroy(&model->lock);
    pthread_mutex_destroy(&model->turn);
    free(model->frame);
    free(model->modules);
    free(model->contexts);
    free(model->drivers);
    free(model);
    return status;
}

int model_open(const char *weights_path, int threads, byoc_model **result) {
    if (result) *result = NULL;
    if (!weights_path || !result) {
        return fail(BYOC_OPTION_ERROR, "%s is null", result ? "weights_path" : "model");
    }
    if (threads < 0 || threads > MAX_THREADS) {
        return fail(
            BYOC_OPTION_ERROR, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    }
    int status = check_cpu();
    byoc_model *model = array(1, sizeof *model, &status);
    if (status) return status;
    pthread_mutex_init(&model->lock, NULL);
    pthread_mutex_init(&model->turn, NULL);
    status = load(model, weights_path, threads ? threads : usable_cores());
    if (status) return unload(model, status);
    *result = model;
    return 0;
}

void model_close(byoc_model *model) {
    if (model) unload(model, 0);
}
