//! Has the kernel kill a rank's process group when the agent and the driver are both gone.
//!
//! Either of the two cleans up after the other. For the case that they die together, each rank
//! holds the read end of a pipe whose closing is set to raise SIGKILL.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// Linux's value; the `libc` crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// A socket that the driver holds open and never reads. A descriptor in its queue stays open for
/// as long as the driver lives.
pub(crate) struct Lifelines {
    deposit: UnixStream,
    withdraw: UnixStream,
}

impl Lifelines {
    pub(crate) fn new([deposit, withdraw]: [OwnedFd; 2]) -> io::Result<Self> {
        let withdraw = UnixStream::from(withdraw);
        withdraw.set_nonblocking(true)?;
        Ok(Self { deposit: deposit.into(), withdraw })
    }

    /// The rank's end, and the agent's.
    pub(super) fn create(&self) -> io::Result<(PipeReader, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        // If the queue is full, the agent's death alone fires this lifeline. That errs on the safe side.
        oarlock_os::send_fds(&self.deposit, &[writer.as_fd()]).ok();
        Ok((reader, writer))
    }

    /// Closes the driver's copies: a plain read discards the descriptors that came with the bytes.
    pub(crate) fn release(&self) {
        (&self.withdraw).read_to_end(&mut Vec::new()).ok();
    }
}

pub(super) fn arm(lifeline: &PipeReader, group: i32) -> io::Result<()> {
    for (command, value) in
        [(F_SETSIG, libc::SIGKILL), (libc::F_SETOWN, -group), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: these commands take an integer, and the descriptor is open.
        if unsafe { libc::fcntl(lifeline.as_raw_fd(), command, value) } == -1 {
            let error = io::Error::last_os_error();
            return if error.raw_os_error() == Some(libc::ESRCH) { Ok(()) } else { Err(error) };
        }
    }
    Ok(())
}
