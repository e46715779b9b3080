/* The threads of the host's pool, whose interface json_runtime.plugin.workers specifies. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

void byoc_pool_init(void *pool, int64_t threads);
void byoc_pool_stop(void *pool);
void *byoc_worker(void *pool);
int32_t byoc_parallel_for(byoc_context *context, byoc_task *task, void *closure, int64_t count);

struct Workers {
    void *pool;
    pid_t process;
    int started;
    pthread_t threads[];
};

/* ThreadSanitizer cannot see the atomics of a pool that came as machine code, and would take each
 * memcpy in a task for a race. So in a program that has it, a job tells it of its two orderings. */
void __tsan_acquire(void *address) __attribute__((weak));
void __tsan_release(void *address) __attribute__((weak));

typedef struct {
    byoc_task *task;
    void *closure;
    char has_started, has_ended;
} WatchedJob;

static int32_t watched_task(void *closure, int64_t begin, int64_t end) {
    WatchedJob *job = closure;
    __tsan_acquire(&job->has_started);
    const int32_t status = job->task(job->closure, begin, end);
    __tsan_release(&job->has_ended);
    return status;
}

static int32_t watched_for(byoc_context *context, byoc_task *task, void *closure, int64_t count) {
    WatchedJob job = {task, closure, 0, 0};
    __tsan_release(&job.has_started);
    const int32_t status = byoc_parallel_for(context, watched_task, &job, count);
    __tsan_acquire(&job.has_ended);
    return status;
}

int start_workers(int threads, struct Workers **result, byoc_context *context) {
    const int64_t nbytes = POOL_BYTES + (int64_t)threads * POOL_BYTES_PER_THREAD;
    struct Workers *workers = calloc(1, sizeof *workers + (size_t)threads * sizeof(pthread_t));
    if (!workers || !(workers->pool = allocate_pages(nbytes))) {
        free(workers);
        return fail_to_allocate(nbytes);
    }
    *result = workers;
    workers->process = getpid();
    byoc_pool_init(memset(workers->pool, 0, (size_t)nbytes), threads);
    context->threads = threads;
    context->pool = workers->pool;
    context->parallel_for = __tsan_acquire ? watched_for : byoc_parallel_for;

    sigset_t all, before; /* The program's handlers are for its own threads. */
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (!error && workers->started < threads - 1) {
        pthread_t *thread = &workers->threads[workers->started];
        error = pthread_create(thread, NULL, byoc_worker, workers->pool);
        workers->started += !error;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) return 0;
    return fail(BYOC_OPTION_ERROR, "cannot start %d threads: %s", threads, strerror(error));
}

void stop_workers(struct Workers *workers) {
    if (!workers) return;
    if (workers->process == getpid()) { /* the child of a fork has none of them */
        byoc_pool_stop(workers->pool);
        for (int i = 0; i < workers->started; i++) pthread_join(workers->threads[i], NULL);
    }
    free(workers->pool);
    free(workers);
}
