/* The thread pool, and the loop over a table of calls.
 *
 * A job is cut into chunks, which the caller and the workers claim under the lock. It is over when
 * its chunks are done, whether or not every worker has woken up for it.
 */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

#include "byoc_native.h"

enum { CHUNKS_PER_THREAD = 4 };

typedef struct {
    byoc_task *task; /* NULL while there is no job */
    void *closure;
    int64_t count, chunks, claimed, done;
    int32_t status;
} Job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_over;
    int64_t threads;
    bool is_stopping;
    Job job;
} Pool;

/* json_runtime.workers provides the memory. C99 has no static_assert. */
typedef char pool_fits_in_its_state[sizeof(Pool) <= 384 ? 1 : -1];

/* Runs chunks until all are claimed. The lock is held, except while one runs. */
static void work(Pool *pool) {
    Job *job = &pool->job;
    while (job->claimed < job->chunks) {
        const int64_t chunk = job->claimed++;
        const int64_t begin = chunk * job->count / job->chunks;
        const int64_t end = (chunk + 1) * job->count / job->chunks;
        pthread_mutex_unlock(&pool->lock);
        const int32_t status = job->task(job->closure, begin, end);
        pthread_mutex_lock(&pool->lock);
        if (status != 0) job->status = status;
        if (++job->done == job->chunks) pthread_cond_signal(&pool->is_over);
    }
}

void byoc_pool_init(Pool *pool, int64_t threads) {
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    pthread_cond_init(&pool->is_over, NULL);
    pool->threads = threads;
}

void byoc_pool_stop(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->is_stopping = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
}

void *byoc_worker(void *state) {
    Pool *pool = state;
    pthread_mutex_lock(&pool->lock);
    for (work(pool); !pool->is_stopping; work(pool)) {
        pthread_cond_wait(&pool->has_work, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

int32_t byoc_parallel_for(byoc_context *context, byoc_task *task, void *closure, int64_t count) {
    Pool *pool = context->pool;
    if (pool->threads == 1 || count <= 1) return task(closure, 0, count);

    pthread_mutex_lock(&pool->lock);
    if (pool->job.task != NULL) {
        pthread_mutex_unlock(&pool->lock);
        return task(closure, 0, count);
    }
    const int64_t most = pool->threads * CHUNKS_PER_THREAD;
    pool->job = (Job){task, closure, count, count < most ? count : most, 0, 0, 0};
    pthread_cond_broadcast(&pool->has_work);
    work(pool);
    while (pool->job.done < pool->job.chunks) pthread_cond_wait(&pool->is_over, &pool->lock);
    const int32_t status = pool->job.status;
    pool->job.task = NULL;
    pthread_mutex_unlock(&pool->lock);
    return status;
}
