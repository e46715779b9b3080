/* All that depends on Linux or on the CPU: its features, the usable cores, and huge pages. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "internal.h"

#define OWN_CGROUPS "/proc/self/cgroup"
#define CGROUPS "/sys/fs/cgroup"

/* Features have LLVM's names. */
#if defined(__x86_64__)
#include <cpuid.h>

/* Older compilers' __builtin_cpu_supports lacks several of these. */
static bool cpu_has(const char *feature) {
    enum { EAX, EBX, ECX, EDX };
    enum { OSXSAVE = 27, YMM = 0x06, ZMM = 0xE6 }; /* The registers that the kernel must save. */
    static const struct {
        char name[12];
        unsigned leaf;
        unsigned char subleaf, word, bit, registers;
    } features[] = {
        {"fma", 1, 0, ECX, 12, YMM},        {"movbe", 1, 0, ECX, 22, 0},
        {"f16c", 1, 0, ECX, 29, YMM},       {"bmi", 7, 0, EBX, 3, 0},
        {"avx2", 7, 0, EBX, 5, YMM},        {"bmi2", 7, 0, EBX, 8, 0},
        {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},
        {"avx512cd", 7, 0, EBX, 28, ZMM},   {"avx512bw", 7, 0, EBX, 30, ZMM},
        {"avx512vl", 7, 0, EBX, 31, ZMM},   {"avx512vnni", 7, 0, ECX, 11, ZMM},
        {"avxvnni", 7, 1, EAX, 4, YMM},     {"lzcnt", 0x80000001, 0, ECX, 5, 0},
        {"avx512bf16", 7, 1, EAX, 5, ZMM},
    };
    unsigned w[4], saved = 0;
    if (__get_cpuid(1, &w[EAX], &w[EBX], &w[ECX], &w[EDX]) && w[ECX] >> OSXSAVE & 1) {
        __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    }
    for (size_t i = 0; i < sizeof features / sizeof *features; i++) {
        if (strcmp(features[i].name, feature) != 0) continue;
        return (saved & features[i].registers) == features[i].registers
            && __get_cpuid_count(features[i].leaf, features[i].subleaf, w, w + 1, w + 2, w + 3)
            && w[features[i].word] >> features[i].bit & 1;
    }
    return false;
}
#else
#include <sys/auxv.h>

static bool cpu_has(const char *feature) {
    return strcmp(feature, "dotprod") == 0 && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#endif

int check_cpu(void) {
    int status = 0;
    for (const char *const *feature = description.cpu_features; *feature; feature++) {
        if (cpu_has(*feature)) continue;
        if (status) say(", %s", *feature);
        else status = fail(BYOC_ARTIFACT_ERROR, "the library's code needs a CPU with %s", *feature);
    }
    if (status) {
        say(", which this one lacks; export it here, or choose a level with the host's option,"
            " as in llvm:cpu=avx2");
    }
    return status;
}

/* Reads up to two numbers from a cgroup's file. Those that are not there stay as they were. */
static void read_numbers(const char *root, const char *group, const char *name, long *a, long *b) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s/%s", root, group, name);
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%ld", a) == 1 && b && fscanf(file, "%ld", b) != 1) *a = 0;
    fclose(file);
}

/* Lowers `cores` to the quota of a cgroup, and of each above it. */
static long within_quotas(long cores, char *group, bool is_version_2) {
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        long quota = 0, period = 0;
        *end = '\0';
        if (is_version_2) {
            read_numbers(CGROUPS, group, "cpu.max", &quota, &period);
        } else {
            read_numbers(CGROUPS "/cpu", group, "cpu.cfs_quota_us", &quota, NULL);
            read_numbers(CGROUPS "/cpu", group, "cpu.cfs_period_us", &period, NULL);
        }
        if (quota > 0 && period > 0 && quota < cores * period) cores = (quota - 1) / period + 1;
    }
    return cores;
}

/* The cores in the affinity mask, or the tightest CPU quota if that is less. */
int usable_cores(void) {
    cpu_set_t masks[8];
    long cores = sched_getaffinity(0, sizeof masks, masks) ? 1 : CPU_COUNT_S(sizeof masks, masks);
    FILE *memberships = fopen(OWN_CGROUPS, "re");
    char line[PATH_MAX];
    while (memberships && fgets(line, sizeof line, memberships)) { /* id:controllers:path */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group && !*controllers) cores = within_quotas(cores, group, true);
        for (const char *name; group && (name = strsep(&controllers, ","));) {
            if (strcmp(name, "cpu") == 0) cores = within_quotas(cores, group, false);
        }
    }
    if (memberships) fclose(memberships);
    return cores < MAX_THREADS ? (int)cores : MAX_THREADS;
}

/* Allocates page-aligned memory, for `free`. */
void *allocate_pages(int64_t nbytes) {
    enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };
    /* A huge page backs only a whole aligned range, so both ends are rounded. */
    const bool is_huge = nbytes >= HUGE_PAGE / 2;
    const size_t size = is_huge ? ((size_t)nbytes + HUGE_PAGE - 1) & -HUGE_PAGE : (size_t)nbytes;
    void *memory;
    if (posix_memalign(&memory, is_huge ? HUGE_PAGE : PAGE, size ? size : 1) != 0) return NULL;
    if (is_huge) madvise(memory, size, MADV_HUGEPAGE); /* a kernel may be built without them */
    return memory;
}
