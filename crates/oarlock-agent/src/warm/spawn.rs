//! Starts new processes for the job's program.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::rc::{Rc, Weak};

use bstr::ByteSlice;
use oarlock_os::{Child, Children};
use oarlock_types::{NodeSpec, Program, variables};

use super::interpreter::Interpreter;
use crate::rank::{Env, of_calling_gang, shared_by_ranks};

const LOCAL_RANK_MACRO: &[u8] = b"${local_rank}";
const RUN_TASK: &str = "__import__('sys').modules['oarlock._rank.task'].main()";
const RUN_SUBMITTED: &str = "__import__('sys').modules['oarlock._rank.submitted'].run_script()";

/// Sessions in which interpreters may be waiting. A fork stays in its server's until it runs.
pub(super) type Sessions = Rc<RefCell<HashMap<i32, Weak<()>>>>;

pub(super) struct Spawner {
    pub(super) spec: Rc<NodeSpec>,
    pub(super) children: Rc<Children>,
    sessions: Sessions,
}

impl Spawner {
    pub(super) fn new(spec: Rc<NodeSpec>, children: Rc<Children>, sessions: Sessions) -> Self {
        Self { spec, children, sessions }
    }

    pub(super) fn owns_session(&self, session: i32) -> bool {
        self.sessions.borrow().get(&session).is_some_and(|users| users.strong_count() > 0)
    }

    /// The program's arguments, with torchrun's macro filled in if a rank is given.
    fn args(&self, local_rank: Option<u32>) -> Vec<OsString> {
        let args = match &self.spec.job.program {
            Program::Script { args, .. } | Program::Module { args, .. } | Program::Command { args, .. } => {
                &args[..]
            }
            Program::Task(_) => &[],
        };
        args.iter().map(|arg| local_rank.map_or_else(|| arg.clone(), |rank| fill_in(arg, rank))).collect()
    }

    /// The rank's arguments, if they differ from those that the fork server started with.
    pub(super) fn own_args(&self, local_rank: u32) -> Option<Vec<Vec<u8>>> {
        let args = self.args(Some(local_rank));
        (args != self.args(None)).then(|| args.into_iter().map(OsString::into_vec).collect())
    }

    /// Starts a program that is not ours to look into.
    pub(super) fn command(
        &self,
        program: &OsStr,
        local_rank: u32,
        env: &Env,
        fds: [BorrowedFd<'_>; 3],
    ) -> io::Result<Child> {
        let [stdout, stderr, lifeline] = fds.map(|fd| fd.try_clone_to_owned());
        let mut command = Command::new(program);
        command.args(self.args(Some(local_rank))).envs(shared_by_ranks(&self.spec)).envs(env);
        command.stdout(stdout?).stderr(stderr?);
        oarlock_os::inherit(&mut command, lifeline?);
        Ok(self.children.spawn(&mut command).map_err(|error| named(program, error))?.0)
    }

    /// Starts Python with the command line that torchrun would use. Our `sitecustomize` takes over
    /// before the program begins, and hands back to the interpreter when a rank is to run.
    pub(super) fn interpreter(&self, env: &Env) -> io::Result<Interpreter> {
        let installation = &self.spec.installation;
        let mut command = Command::new(&installation.python);
        command.arg("-u");
        of_calling_gang().for_each(|name| _ = command.env_remove(name));
        let setting = self.spec.job.call().map(|call| &call.setting);
        if let Some(setting) = setting {
            command.current_dir(&setting.directory);
            setting.unset.iter().for_each(|name| _ = command.env_remove(name));
        }
        let (kind, target) = match &self.spec.job.program {
            Program::Script { path, .. }
                if self.spec.job.sources.is_some() && path.as_bytes().ends_with(b".py") =>
            {
                ("script", vec!["-c".as_ref(), RUN_SUBMITTED.as_ref(), path.as_os_str()])
            }
            Program::Script { path, .. } => ("script", vec![path.as_os_str()]),
            Program::Module { name, .. } => ("module", vec!["-m".as_ref(), name.as_ref()]),
            Program::Task(_) | Program::Command { .. } => ("task", vec!["-c".as_ref(), RUN_TASK.as_ref()]),
        };
        command.args(target).args(self.args(None)).envs(shared_by_ranks(&self.spec)).envs(env);

        let mut path = installation.package.join("_rank/site").into_os_string();
        let users_path = self
            .spec
            .job
            .env
            .get("PYTHONPATH")
            .map(OsString::from)
            .or_else(|| std::env::var_os("PYTHONPATH"));
        if let Some(users_path) = &users_path.as_ref().filter(|path| !path.is_empty()) {
            path.extend([":".as_ref(), users_path.as_os_str()]);
        }
        let (ours, theirs) = UnixStream::pair()?;
        let boot = serde_json::json!({
            "fd": oarlock_os::inherit(&mut command, theirs),
            "kind": kind,
            "path": setting.map(|setting| setting.leading_path.as_ref().unwrap_or(&setting.path)),
            "keeps_path": setting.is_some_and(|setting| setting.leading_path.is_some()),
            "sources": self.spec.job.sources,
            "had_pythonpath": users_path.is_some(),
            "scratch": self.spec.scratch.to_string_lossy(),
        });
        command.env("PYTHONPATH", path).env(variables::BOOT, boot.to_string());
        // Python sets its streams up for the kind of file that it finds, and a rank's cannot seek.
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let (child, mut process) =
            self.children.spawn(&mut command).map_err(|error| named(installation.python.as_ref(), error))?;

        let session = Rc::new(());
        self.sessions.borrow_mut().retain(|_, users| users.strong_count() > 0);
        self.sessions.borrow_mut().insert(child.pid, Rc::downgrade(&session));
        let mut interpreter = Interpreter::new(child, ours, session)?;
        interpreter.early_output = (process.stdout.take(), process.stderr.take());
        Ok(interpreter)
    }
}

fn named(program: &OsStr, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", program.display()))
}

fn fill_in(arg: &OsStr, local_rank: u32) -> OsString {
    OsString::from_vec(arg.as_bytes().replace(LOCAL_RANK_MACRO, local_rank.to_string()))
}
