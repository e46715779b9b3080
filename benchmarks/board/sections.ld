/* QEMU loads each section where it is to run, and its RAM starts as zeros. */
SECTIONS {
    .vectors : { KEEP(*(.vectors)) } > VECTORS
    .text : { *(.text .text.* .rodata .rodata.*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : { *(.data .data.* .bss .bss.* COMMON) } > RAM
    initial_stack = ORIGIN(RAM) + LENGTH(RAM);
}
