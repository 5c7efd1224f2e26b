//! Runs a command under `ptrace`, and kills it just before a chosen file operation.
//!
//! The tracer sees system calls, so it does not matter through which library they are made. Every
//! call counts as a file operation unless it is known to change no file.

#![allow(unsafe_code, reason = "ptrace and seccomp have no safe interface")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::ptr::null_mut;

use libc::{c_int, c_long, c_void, pid_t};

/// System calls that change nothing that a process could see in a file or a folder.
const HARMLESS_CALLS: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_clone,
    libc::SYS_clone3,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fcntl,
    libc::SYS_fdatasync,
    libc::SYS_flock,
    libc::SYS_fstat,
    libc::SYS_fsync,
    libc::SYS_futex,
    libc::SYS_getcwd,
    libc::SYS_getdents64,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_lseek,
    libc::SYS_madvise,
    libc::SYS_mprotect,
    libc::SYS_munmap,
    libc::SYS_newfstatat,
    libc::SYS_prctl,
    libc::SYS_pread64,
    libc::SYS_prlimit64,
    libc::SYS_read,
    libc::SYS_readlinkat,
    libc::SYS_recvfrom,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    libc::SYS_statx,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
];
/// What `PTRACE_O_TRACESYSGOOD` makes the signal of a stop at a system call.
const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;

/// A system call at its entry.
struct SystemCall {
    number: c_long,
    arguments: [u64; 6],
}

impl SystemCall {
    fn may_change_files(&self) -> bool {
        let has_flags = |index: usize, flags: c_int| self.arguments[index] as c_int & flags != 0;
        match self.number {
            libc::SYS_openat => has_flags(2, libc::O_CREAT | libc::O_TRUNC),
            libc::SYS_write => self.arguments[0] as c_int > libc::STDERR_FILENO,
            libc::SYS_mmap => has_flags(2, libc::PROT_WRITE) && has_flags(3, libc::MAP_SHARED),
            number => !HARMLESS_CALLS.contains(&number),
        }
    }
}

/// Kills the command before its file operation `position`, counted from 0, and returns the number
/// of that system call. Returns `None` if the command ends first, and asserts that it succeeded.
#[allow(clippy::zombie_processes, reason = "`wait_for_any_thread` reaps it")]
pub fn kill_before_operation(command: &mut Command, position: usize) -> Option<c_long> {
    command.stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes one system call, which is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(|| check(request(libc::PTRACE_TRACEME, 0, 0))) };
    let mut child = command.spawn().expect("this test needs ptrace");
    let (main_thread, _) = wait_for_any_thread();
    let options = libc::PTRACE_O_TRACESYSGOOD
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_EXITKILL;
    check(request(libc::PTRACE_SETOPTIONS, main_thread, options)).unwrap();
    request(libc::PTRACE_SYSCALL, main_thread, 0);

    let mut operations = 0;
    let mut killed_at = None;
    loop {
        let (thread, status) = wait_for_any_thread();
        if !libc::WIFSTOPPED(status) {
            if thread != main_thread {
                continue;
            }
            assert!(killed_at.is_some() || status == 0, "{command:?}: {status}");
            return killed_at;
        }
        let signal = libc::WSTOPSIG(status);
        if signal == SYSCALL_STOP
            && let Some(call) = entered_call(thread).filter(SystemCall::may_change_files)
        {
            if operations == position {
                // The kernel does not make a call at whose entry its thread was killed.
                child.kill().unwrap();
                killed_at = Some(call.number);
            }
            operations += 1;
        }
        // These stops come from tracing, and are no signals for the command.
        let is_from_tracing = [SYSCALL_STOP, libc::SIGTRAP, libc::SIGSTOP].contains(&signal);
        let delivered = if is_from_tracing { 0 } else { signal };
        request(libc::PTRACE_SYSCALL, thread, delivered);
    }
}

/// Makes the command see a file system like some network ones, without locks or exchanges.
pub fn deny_locks_and_exchanges(command: &mut Command) -> &mut Command {
    let instruction = |code: u32, skip_if_unequal: u8, value: u32| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_unequal,
        k: value,
    };
    // The filter loads the call's number, which is the first word of its input.
    let mut filter = vec![instruction(libc::BPF_LD | libc::BPF_ABS, 0, 0)];
    for (call, error) in [
        (libc::SYS_flock, libc::ENOLCK),
        (libc::SYS_renameat2, libc::EINVAL),
    ] {
        let failure = libc::SECCOMP_RET_ERRNO | error as u32;
        filter.push(instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        filter.push(instruction(libc::BPF_RET, 0, failure));
    }
    filter.push(instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));

    let install = move || {
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_mut_ptr(),
        };
        let mode = c_long::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `program` and its filter outlive the calls, which only read them.
        unsafe {
            check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_i64, 0_i64, 0_i64, 0_i64).into())?;
            check(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program).into())
        }
    };
    // SAFETY: the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(install) }
}

fn check(result: c_long) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Makes a request of `ptrace` that takes a number. It fails if `thread` has been killed.
fn request(kind: libc::c_uint, thread: pid_t, value: c_int) -> c_long {
    // SAFETY: none of this file's requests through here reads or writes this process's memory.
    unsafe { libc::ptrace(kind, thread, null_mut::<c_void>(), c_long::from(value)) }
}

/// Waits for a thread that this thread traces, and leaves the children of other tests alone.
fn wait_for_any_thread() -> (pid_t, c_int) {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    let thread = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
    check(thread.into()).unwrap();
    (thread, status)
}

/// The call that a stopped thread is entering, or `None` if it is leaving one.
fn entered_call(thread: pid_t) -> Option<SystemCall> {
    // SAFETY: the struct is all integers, and the kernel writes at most the size that it is given.
    // `op` says which member of the union it has filled.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        let size = size_of_val(&info);
        libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, thread, size, &raw mut info);
        if info.op != libc::PTRACE_SYSCALL_INFO_ENTRY {
            return None;
        }
        Some(SystemCall {
            number: info.u.entry.nr as c_long,
            arguments: info.u.entry.args,
        })
    }
}
