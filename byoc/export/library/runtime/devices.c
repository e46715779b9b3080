/* Calling a device's driver, and naming the device in each failure. No call is made for 0 bytes. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

static int checked(const byoc_model *model, int64_t device, const char *task, int32_t status) {
    if (status == 0) return 0;
    fail(BYOC_RUN_ERROR, "the device '%s' failed to %s: ", description.devices[device].name, task);
    if (model->drivers[device].explain) say("%s", model->drivers[device].explain(status));
    else say("status %d", status);
    return BYOC_RUN_ERROR;
}

int start_device(byoc_model *model, int64_t device) {
    const int32_t status = description.devices[device].start(&model->drivers[device]);
    return checked(model, device, "start", status);
}

int call_hook(const byoc_model *model, int64_t device, Hook hook, int earlier) {
    static const char names[][12] = {
        "activate", "open", "close", "deactivate", "synchronise", "release"};
    const byoc_driver *driver = &model->drivers[device];
    const byoc_device *its = &driver->device;
    int32_t (*const hooks[])(void *) = {
        its->activate, its->open, its->close, its->deactivate, its->synchronise, driver->release};
    const int32_t status = hooks[hook] ? hooks[hook](its->handle) : 0;
    return earlier ? earlier : checked(model, device, names[hook], status);
}

/* After a failure, `*address` is null. */
int allocate_on(const byoc_model *model, int64_t device, int64_t nbytes, void **address) {
    if (device == HOST) return (*address = allocate_pages(nbytes)) ? 0 : fail_to_allocate(nbytes);
    const byoc_device *its = &model->drivers[device].device;
    const int32_t status = nbytes ? its->allocate(its->handle, address, nbytes) : 0;
    if (status || !nbytes) *address = NULL;
    return checked(model, device, "allocate", status);
}

int free_on(const byoc_model *model, int64_t device, void *address, int earlier) {
    if (device == HOST) free(address);
    if (device == HOST || !address) return earlier;
    const byoc_device *its = &model->drivers[device].device;
    earlier = call_hook(model, device, SYNCHRONISE, earlier);
    const int32_t status = its->free(its->handle, address);
    return earlier ? earlier : checked(model, device, "free", status);
}

int upload(const byoc_model *model, int64_t device, void *to, const void *from, int64_t nbytes) {
    if (nbytes == 0) return 0;
    const byoc_device *its = &model->drivers[device].device;
    return checked(model, device, "upload", its->upload(its->handle, to, from, nbytes));
}

int download(const byoc_model *model, int64_t device, void *to, const void *from, int64_t nbytes) {
    if (nbytes == 0) return 0;
    const byoc_device *its = &model->drivers[device].device;
    const int32_t status = its->download(its->handle, to, from, nbytes);
    if (status) return checked(model, device, "download", status);
    return call_hook(model, device, SYNCHRONISE, 0);
}

int copy_on(const byoc_model *model, int64_t device, void *to, const void *from, byoc_rows rows) {
    if (rows.nbytes == 0 || rows.number == 0) return 0;
    const byoc_driver *driver = &model->drivers[device];
    if (!driver->copy) {
        return fail(BYOC_RUN_ERROR, "the device '%s' cannot copy within its own memory",
            description.devices[device].name);
    }
    return checked(model, device, "copy", driver->copy(driver->device.handle, to, from, &rows));
}

/* Whether a caller's tensor lies in a device's memory. */
bool is_on(const byoc_model *model, int64_t device, const byoc_tensor *tensor) {
    const byoc_driver *driver = &model->drivers[device];
    return driver->device_type && driver->device_type == tensor->device.device_type
        && driver->device_id == tensor->device.device_id;
}

/* A device serves one thread at a time. A model that has none needs no turns. */
void take_turn(byoc_model *model) {
    if (description.device_count > 1) pthread_mutex_lock(&model->turn);
}

void end_turn(byoc_model *model) {
    if (description.device_count > 1) pthread_mutex_unlock(&model->turn);
}
