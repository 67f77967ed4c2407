//! How `oarlock stacks`, on any machine, asks a job's coordinator and is answered.

use std::io;

use oarlock_types::split_job_id;

use crate::Run;

const STACKS: &str = "stacks";

impl Run {
    fn stacks_key(&self, job: &str, kind: &str) -> String {
        self.key(&format!("{STACKS}/{}.{kind}", split_job_id(job).1))
    }

    /// Asks the job's coordinator for its ranks' stacks. The answer begins with the question.
    pub fn ask_for_stacks(&self, job: &str) -> io::Result<()> {
        self.objects().put(&self.stacks_key(job, "question"), crate::unique_name()?.as_bytes())
    }

    pub fn stacks_question(&self, job: &str) -> io::Result<Option<Vec<u8>>> {
        self.objects().get(&self.stacks_key(job, "question"))
    }

    pub fn answer_with_stacks(&self, job: &str, question: &[u8], stacks: &str) -> io::Result<()> {
        self.objects().put(&self.stacks_key(job, "answer"), &[question, stacks.as_bytes()].concat())
    }

    /// The answer to the latest question, which may be a later asker's.
    pub fn stacks(&self, job: &str) -> io::Result<Option<String>> {
        let (question, answer) =
            (self.stacks_question(job)?, self.objects().get(&self.stacks_key(job, "answer"))?);
        let answer =
            question.zip(answer.as_deref()).and_then(|(question, answer)| answer.strip_prefix(&question[..]));
        Ok(answer.map(|stacks| String::from_utf8_lossy(stacks).into()))
    }
}
