//! The `fulmen` command. Its code is in the library, so that the Python wheel can hold it too.

use std::process::ExitCode;

// Each op of a forward pass allocates and frees megabytes. glibc's allocator would return that
// memory to the operating system every time, which is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    fulmen::cli::main(std::env::args_os()).into()
}
