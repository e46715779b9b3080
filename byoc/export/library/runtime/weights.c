/* Mapping the file that weights.py writes, and checking every byte of it. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

typedef struct {
    char magic[16];
    uint64_t nbytes, checksum[4], unused;
} Header;

static Header expected_header(void) {
    Header header;
    memcpy(&header, description.header, sizeof header);
    return header;
}

static bool has_checksum(const Header *header) {
    const uint32_t *words = (const uint32_t *)(header + 1);
    uint64_t a = 0, b = 0, c = 0, d = 0;
    for (uint64_t i = 0; i < (header->nbytes - sizeof *header) / sizeof *words; i++) {
        d += c += b += a += words[i];
    }
    return memcmp(header->checksum, (uint64_t[]){a, b, c, d}, sizeof header->checksum) == 0;
}

/* Says what is wrong with a mapped file, if anything is. */
static const char *fault_of(const Header *header, uint64_t nbytes) {
    const Header expected = expected_header();
    if (memcmp(header->magic, expected.magic, sizeof expected.magic) != 0) {
        return "it is not a byoc weights file";
    }
    if (header->nbytes != nbytes || header->unused || !has_checksum(header)) {
        return "it is truncated or damaged";
    }
    if (memcmp(header, &expected, sizeof expected) != 0) {
        return "it was exported with another library";
    }
    return NULL;
}

static const char *map_file(int file, const char **weights) {
    struct stat status;
    if (fstat(file, &status) != 0) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "it is not a regular file";
    const size_t nbytes = (size_t)status.st_size;
    if (nbytes < sizeof(Header)) return "it is too short to be a byoc weights file";
    void *memory = mmap(NULL, nbytes, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (memory == MAP_FAILED) return strerror(errno);
    const char *fault = fault_of(memory, nbytes);
    if (fault) munmap(memory, nbytes);
    else *weights = memory;
    return fault;
}

int map_weights(const char *path, const char **weights) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would wait */
    const char *fault = file < 0 ? strerror(errno) : map_file(file, weights);
    if (file >= 0) close(file);
    return fault ? fail(BYOC_ARTIFACT_ERROR, "cannot load %s: %s", path, fault) : 0;
}

void unmap_weights(const char *weights) {
    if (weights) munmap((void *)weights, expected_header().nbytes);
}

byoc_tensor mapped(const byoc_model *model, const byoc_constant *constant) {
    byoc_tensor tensor = constant->tensor;
    tensor.data = (void *)(model->weights + tensor.byte_offset);
    tensor.byte_offset = 0;
    return tensor;
}
