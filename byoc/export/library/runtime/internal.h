/* What the files of the library's runtime share.
 *
 * The runtime is the same for every model, and drives the compiled Program as the module
 * json_runtime.format.executable specifies. description.py writes `description`, and generated.h
 * with the constants that Python defines. The linker gives `model_open` and the rest their prefix.
 */
#ifndef INTERNAL_H
#define INTERNAL_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "byoc_module.h"
#include "generated.h"
#include "model.h"

enum { HOST = 0, NONE = -1 };

/* Bytes of the weights file. */
typedef struct {
    int64_t offset, nbytes;
} Span;

/* How a run passes one of the signature's inputs or outputs. */
typedef struct {
    const char *label; /* For messages: "the input 'x'". */
    int32_t slot;
    const byoc_constant *fallback; /* An input's default. */
    int32_t device;                /* Besides the host, where the caller may have it. */
} Port;

typedef struct {
    const char *label;
    int32_t input_slot, output_slot, room_slot;
    int32_t device, axis; /* The axis that has spare room, or NONE. */
    bool is_in_place;
    const int64_t *initial_shape;
    const int32_t *like; /* For each axis, the slot of an input's extent to start as, or NONE. */
} StatePort;

/* A module that its runtime loads. In a constant, `byte_offset` counts from the file's start. */
typedef struct {
    const char *runtime;
    byoc_runtime_entry *entry;
    Span data;
    int32_t device, constant_count, symbol_count;
    const byoc_constant *constants;
    const char *const *symbols;
    byoc_kernel *launcher;
} ModuleEntry;

typedef struct {
    const char *name;
    byoc_device_entry *start;
} DeviceEntry;

/* The rows of the tables in the weights file. */
typedef struct {
    int64_t module;   /* NONE if the kernel is linked in. */
    int64_t position; /* Among that module's symbols, or in `kernels`. */
    int64_t device, is_reentrant;
} CalleeRow;

typedef struct {
    int64_t device;
    Span data; /* Rows with the same device and data are neighbours. */
    int64_t slot;
} ConstantRow;

typedef struct {
    int64_t device, slot;
} CellRow;

typedef struct {
    unsigned char header[64]; /* Of the weights file. */
    const char *const *cpu_features;
    byoc_signature signature;
    const Port *inputs, *outputs;
    const StatePort *states;
    const int32_t *output_roles; /* For each of the Program's: its position, or ~ a state's. */
    int32_t entropy_slot, run_number_slot; /* The ports of the hidden inputs, or NONE. */

    byoc_kernel *machine, *const *kernels;
    int32_t module_count, device_count; /* The host counts as a device. */
    const ModuleEntry *modules;
    const DeviceEntry *devices;

    Span code, frame, callees, constants, cells;
    int32_t callees_slot, undo_slot;
    Span failures, sites, messages; /* Lines that end in nulls, which errors.c reads. */
} Description;

extern const Description description;

#define ROW_COUNT(table, Row) (description.table.nbytes / (int64_t)sizeof(Row))
#define ROWS(model, table, Row) ((const Row *)((model)->weights + description.table.offset))

typedef struct Frame Frame;
typedef struct Loan Loan;

struct byoc_model {
    const char *weights;
    int64_t *frame;         /* What each new frame starts from. */
    byoc_context *contexts; /* For each callee. */
    byoc_module *modules;
    byoc_driver *drivers; /* For each device. That of the host is unused. */
    int32_t started_devices;
    struct Workers *workers;
    pthread_mutex_t turn; /* Held while a device is in use. */

    pthread_mutex_t lock; /* Guards the rest. */
    Frame *idle_frames;
    Loan *loans;
    byoc_state *states;
    uint64_t runs;
};

/* errors.c. `fail` starts this thread's message and returns `status`. The `say`s add to it. */
int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void say_type(const byoc_tensor *tensor);
int fail_to_allocate(int64_t nbytes);
int explain_check(const byoc_model *model, const int64_t *frame);
int explain_kernel(const byoc_model *model, const int64_t *frame);

/* system.c */
int check_cpu(void);
int usable_cores(void);
void *allocate_pages(int64_t nbytes);

/* weights.c */
int map_weights(const char *path, const char **weights);
void unmap_weights(const char *weights);
byoc_tensor mapped(const byoc_model *model, const byoc_constant *constant);

/* workers.c. A start fills in the fields of `context` that are the pool's. */
int start_workers(int threads, struct Workers **workers, byoc_context *context);
void stop_workers(struct Workers *workers);

/* tensors.c */
bool is_blank(const byoc_tensor *tensor);
char *start_of(const byoc_tensor *tensor);
int64_t bytes_of(byoc_dtype dtype, int32_t ndim, const int64_t *shape);
bool is_dense(const byoc_tensor *tensor);
bool overlap(const byoc_tensor *a, const byoc_tensor *b);
void copy_densely(char *target, const byoc_tensor *source);
int check_tensor(const byoc_tensor *tensor, const byoc_port *port, const char *label);
int check_dense(const byoc_tensor *tensor, const byoc_port *port, const char *label);
int check_shape(const byoc_tensor *tensor, const int64_t *shape, const char *label);

/* devices.c. The memory of the host is one more device's. `earlier` is the status so far: if it
 * is a failure, the call is still made, but that failure is the one that stands. */
typedef enum { ACTIVATE, OPEN, CLOSE, DEACTIVATE, SYNCHRONISE, RELEASE } Hook;
int start_device(byoc_model *model, int64_t device);
int call_hook(const byoc_model *model, int64_t device, Hook hook, int earlier);
int allocate_on(const byoc_model *model, int64_t device, int64_t nbytes, void **address);
int free_on(const byoc_model *model, int64_t device, void *address, int earlier);
int upload(const byoc_model *model, int64_t device, void *to, const void *from, int64_t nbytes);
int download(const byoc_model *model, int64_t device, void *to, const void *from, int64_t nbytes);
int copy_on(const byoc_model *model, int64_t device, void *to, const void *from, byoc_rows rows);
bool is_on(const byoc_model *model, int64_t device, const byoc_tensor *tensor);
void take_turn(byoc_model *model);
void end_turn(byoc_model *model);

/* run.c */
int free_run_memory(byoc_model *model, int status);

/* state.c. From `begin_run` to `end_run`, a run has its state and the devices to itself. Its
 * state is bound after its inputs, and advances only if it is settled with a status of 0. */
int begin_run(byoc_model *model, byoc_state *state);
void end_run(byoc_model *model, byoc_state *state);
int bind_state(byoc_state *state, int64_t *frame);
int spare_state(byoc_state *state, int64_t position, int64_t *frame);
int make_room(byoc_state *state, int64_t position, int64_t room, int64_t *frame);
void settle_state(byoc_state *state, const int64_t *frame, int status);

#endif
