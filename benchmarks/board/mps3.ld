/* QEMU's mps3-an547. It boots from 512K at 0, which is too little for the larger models. */
MEMORY {
    VECTORS (r) : ORIGIN = 0, LENGTH = 1K
    FLASH (rx) : ORIGIN = 0x01000000, LENGTH = 2M
    RAM (rw) : ORIGIN = 0x21000000, LENGTH = 4M
}
INCLUDE sections.ld
