"""Running one virtual machine with QEMU: booting, saving, restoring and migrating it."""
