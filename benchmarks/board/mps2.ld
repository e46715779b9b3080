/* QEMU's mps2-an385 and mps2-an386. */
MEMORY {
    VECTORS (r) : ORIGIN = 0, LENGTH = 1K
    FLASH (rx) : ORIGIN = 1K, LENGTH = 4M - 1K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
INCLUDE sections.ld
