//! What the command lines of all the lab's guests share.

use std::path::{Path, PathBuf};
use std::process::Command;

pub const MEMORY: &str = "3G";

/// QEMU with two processors and the console on its standard output, to boot the prepared `kernel`
/// with these further `parameters`.
pub fn qemu(kernel: &Path, firmware: &[PathBuf], parameters: &str) -> Command {
    let mut qemu = Command::new("qemu-system-x86_64");
    for path in firmware {
        qemu.arg("-L").arg(path);
    }
    // A plain CPU model and fixed addresses let the emulator reuse translated code, which makes
    // starting a process ten times faster.
    let machine = "-nodefaults -no-reboot -display none -serial stdio -accel tcg,thread=multi -cpu qemu64 -smp 2";
    let command_line = format!(
        "console=ttyS0 loglevel=3 panic=-1 mitigations=off norandmaps nowatchdog no_timer_check tsc=reliable \
         init_on_alloc=0 cryptomgr.notests {parameters}"
    );
    qemu.args(machine.split_whitespace()).args(["-m", MEMORY]);
    qemu.arg("-kernel").arg(kernel.join("vmlinuz"));
    qemu.args(["-append", &command_line]);
    qemu
}
