/* Runs `net` once on the inputs in in.bin. Writes to out.bin the run's instructions and the depth
   of its stack, as two uint64s, and then its outputs. Files are the emulator's, by semihosting.

   INPUTS is the number of inputs, and TENSOR_BYTES lists the sizes of those and of the outputs.
   It is linked without system calls, so the link fails if anything wants a heap. */
#include <string.h>

#include "net.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define SYSTICK_CONTROL REGISTER(0xe000e010)
#define SYSTICK_RELOAD REGISTER(0xe000e014)
#define SYSTICK_VALUE REGISTER(0xe000e018)
#define COPROCESSOR_ACCESS REGISTER(0xe000ed88)

enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023 };
enum { READ_BINARY = 1, WRITE_BINARY = 5 };
enum { PERIOD = 1 << 24, RULER = 4000000, WATCHED_WORDS = 4096, GUARD = 64, PAINT = 0xa5 };

static const uint32_t sizes[] = {TENSOR_BYTES, NET_WORKSPACE_BYTES};
enum { BUFFERS = sizeof sizes / sizeof *sizes };
static _Alignas(GUARD) uint8_t memory[3 << 20];
static volatile uint32_t wraps;

static uintptr_t semihost(uintptr_t operation, const void *argument) {
    register uintptr_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void fail(void) { semihost(EXIT, (void *)FAILED); }

static uintptr_t open_file(const char *name, uintptr_t mode) {
    return semihost(OPEN, (uintptr_t[]){(uintptr_t)name, mode, strlen(name)});
}

static void transfer(uintptr_t operation, uintptr_t file, void *data, uint32_t size) {
    if (size && semihost(operation, (uintptr_t[]){file, (uintptr_t)data, size})) fail();
}

/* Under `-icount shift=0` each instruction takes 1 ns, so SysTick counts them, up to 40 a tick. */
static void start_clock(void) {
    SYSTICK_RELOAD = PERIOD - 1;
    SYSTICK_VALUE = wraps = 0;
    SYSTICK_CONTROL = 7; /* on, interrupting, from the processor's clock */
}

static void on_wrap(void) { wraps++; }

static uint64_t stop_clock(void) {
    SYSTICK_CONTROL = 6;
    return (uint64_t)wraps * PERIOD + (PERIOD - SYSTICK_VALUE) % PERIOD;
}

/* The ticks of a loop of exactly RULER instructions. */
static uint64_t ticks_of_ruler(void) {
    uint32_t turns = RULER / 2;
    start_clock();
    __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(turns) : : "cc");
    return stop_clock();
}

__attribute__((noinline)) static void run(void) {
    static void *buffers[BUFFERS];
    const uintptr_t in = open_file("in.bin", READ_BINARY), out = open_file("out.bin", WRITE_BINARY);
    for (uint32_t i = 0, used = 0; i < BUFFERS; used += (sizes[i++] / GUARD + 2) * GUARD) {
        buffers[i] = memset(memory + used, PAINT, sizes[i] + GUARD);
        if (i < INPUTS) transfer(READ, in, buffers[i], sizes[i]);
    }

    const uint64_t ruler = ticks_of_ruler();
    volatile uint32_t *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int i = 1; i <= WATCHED_WORDS; i++) top[-i] = PAINT;
    start_clock();
    if (net_run_packed(buffers, NULL, NULL) != 0) fail();
    const uint64_t ticks = stop_clock();
    int words = WATCHED_WORDS;
    while (words && top[-words] == PAINT) words--;

    transfer(WRITE, out, (uint64_t[]){ticks * RULER / ruler, 4 * words}, 2 * sizeof(uint64_t));
    for (uint32_t i = 0; i < BUFFERS; i++) {
        for (int n = 0; n < GUARD; n++)
            if (((uint8_t *)buffers[i])[sizes[i] + n] != PAINT) fail();
        if (i >= INPUTS && i < BUFFERS - 1) transfer(WRITE, out, buffers[i], sizes[i]);
    }
}

static void on_reset(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
    COPROCESSOR_ACCESS |= 0xfu << 20;
    __asm__ volatile("dsb; isb" : : : "memory");
#endif
    run();
    semihost(EXIT, (void *)FINISHED);
}

extern char initial_stack[];

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[15])(void);
} vectors = {initial_stack, {on_reset, fail, fail, fail, fail, fail, [14] = on_wrap}};
