//! A job's batch script.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use oarlock_types::{Location, SlurmProfile, counted, variables};

use super::Allocation;
use crate::Needs;

/// Beyond the grace period: for the snapshot to be stored, and the job to be requeued.
const WARNING_SLACK: u64 = 15;
const LONGEST_NAME: usize = 64;
const OUR_OPTIONS: [&str; 9] = ["--output", "-o", "--error", "-e", "--array", "-a", "--wait", "-W", "--wrap"];

pub enum Work<'a> {
    /// The file that has the calls, and how many they are.
    Tasks(&'a Path, usize),
    Launch(&'a [OsString]),
    /// The function of a detached workflow.
    Drive,
}

pub struct Script<'a> {
    pub profile: &'a SlurmProfile,
    pub profile_name: &'a str,
    /// If the script is to run at once, in that.
    pub allocation: Option<&'a Allocation>,
    pub needs: &'a Needs,
    pub work: Work<'a>,
    pub directory: &'a Path,
    pub store: &'a Location,
    pub python: &'a Path,
}

/// One word to bash, on one line: `sbatch` refuses a carriage return, and reads directives by the line.
fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte);
    match word.to_str() {
        Some(text) if !text.is_empty() && word.as_bytes().iter().all(is_plain) => text.into(),
        Some(text) if !text.contains(char::is_control) => format!("'{}'", text.replace('\'', r"'\''")),
        _ => format!("$'{}'", word.as_bytes().escape_ascii()),
    }
}

fn words<T: AsRef<OsStr>>(words: impl IntoIterator<Item = T>) -> String {
    words.into_iter().map(quoted).collect::<Vec<_>>().join(" ")
}

fn option(name: &str, value: Option<impl ToString>) -> Option<Result<String, String>> {
    let value = value?.to_string();
    Some(
        match value.is_empty()
            || value.contains(|c: char| c.is_control() || c.is_whitespace() || "\"'\\#".contains(c))
        {
            true => Err(format!("{value:?} cannot be Slurm's --{name}")),
            false => Ok(format!("--{name}={value}")),
        },
    )
}

/// One of the profile's further options.
fn own_directive(text: &str) -> Result<String, String> {
    let name = text.split(['=', ' ']).next().unwrap_or(text);
    let is_ours = |each: &&str| name == *each || (each.len() == 2 && name.starts_with(each));
    match text.split_once('=') {
        _ if !text.starts_with('-') || text.contains(char::is_control) => {
            Err(format!("{text:?} is not an option of sbatch; write each as \"--name=value\""))
        }
        _ if OUR_OPTIONS.iter().any(is_ours) => Err(format!("sbatch's {name} is for Oarlock to set")),
        Some((name, value))
            if value.contains([' ', '#']) && !value.contains(['"', '\'']) && !value.contains(" -") =>
        {
            Ok(format!("{name}=\"{value}\""))
        }
        _ => Ok(text.into()),
    }
}

fn mebibytes(bytes: u64) -> String {
    format!("{}M", bytes.div_ceil(1 << 20))
}

impl Script<'_> {
    fn gpus(&self) -> Option<String> {
        let count = self.needs.gpus.filter(|count| *count > 0)?;
        let kind = self.needs.gpu_type.as_ref().or(self.profile.gpu_type.as_ref());
        Some(kind.map_or(count.to_string(), |kind| format!("{kind}:{count}")))
    }

    fn layout(&self, nodes: String) -> Vec<Option<Result<String, String>>> {
        match self.needs.packs {
            true => vec![option("ntasks", Some(self.needs.max_nodes)), option("gpus-per-task", self.gpus())],
            false => vec![
                option("nodes", Some(nodes)),
                option("gres", self.gpus().map(|gpus| format!("gpu:{gpus}"))),
            ],
        }
    }

    fn directives(&self) -> Result<Vec<String>, String> {
        let (profile, needs, is_driver) = (self.profile, self.needs, matches!(self.work, Work::Drive));
        let own = profile.driver_sbatch.as_ref().filter(|_| is_driver).unwrap_or(&profile.sbatch);
        let name: String = (needs.name.rsplit('/').next().unwrap_or_default().chars().take(LONGEST_NAME))
            .map(|c| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' })
            .collect();
        let nodes = match (needs.min_nodes, needs.max_nodes) {
            (least, most) if least < most => format!("{least}-{most}"),
            (_, most) => most.to_string(),
        };
        let cpus = needs.cpus.or(profile.cpus.filter(|_| !is_driver)).unwrap_or(needs.ranks_per_node);
        // Slurm refuses two kinds of request for memory.
        let has_memory = own.iter().any(|each| each.starts_with("--mem=") || each.starts_with("--mem-per"));
        let memory = needs.memory.or(profile.memory).filter(|_| !has_memory);
        let lead = (needs.grace.as_secs() + WARNING_SLACK).min(u16::MAX.into());
        let last_index = if let Work::Tasks(_, count @ 2..) = self.work { Some(count - 1) } else { None };
        let options = [
            option("cpus-per-task", Some(cpus)),
            match needs.packs {
                true => option("mem-per-cpu", memory.map(|bytes| mebibytes(bytes / u64::from(cpus.max(1))))),
                false => option("mem", memory.map(mebibytes)),
            },
            option("tmp", needs.disk.map(mebibytes)),
            option("partition", profile.partition.as_ref()),
            option("account", profile.account.as_ref()),
            option("qos", profile.qos.as_ref()),
            option("constraint", profile.constraint.as_ref()),
            option("time", profile.time.as_ref()),
            option("array", last_index.map(|last| format!("0-{last}"))),
            option("signal", Some(format!("B:USR1@{lead}"))),
            option("open-mode", Some("append")),
            Some(Ok("--requeue".into())),
        ];
        let name = option("job-name", Some(if name.is_empty() { "oarlock" } else { &name }));
        [name]
            .into_iter()
            .chain(self.layout(nodes))
            .chain(options)
            .flatten()
            .chain(own.iter().map(|each| own_directive(each)))
            .collect()
    }

    /// The options of a step that takes a part of the user's allocation.
    fn share_of(&self, allocation: &Allocation) -> Result<Vec<String>, String> {
        let needs = self.needs;
        let nodes = needs.max_nodes.min(allocation.nodes);
        if nodes < needs.min_nodes && !needs.packs {
            return Err(format!(
                "it needs {}, and this allocation has {nodes}; to queue it, run this outside the allocation",
                counted(needs.min_nodes, "node")
            ));
        }
        let options = [
            option("ntasks", (!needs.packs).then_some(nodes)),
            option("nodes", needs.packs.then_some(nodes)),
            option("cpus-per-task", Some(allocation.cpus_for(needs))),
            option("gres", (self.gpus().is_none() && !needs.is_gang).then_some("none")),
            // 0 is the job's memory, without keeping it from other steps.
            option("mem", Some(needs.memory.filter(|_| !needs.packs).map_or("0".into(), mebibytes))),
            Some(Ok(if allocation.is_in_step { "--overlap" } else { "--exact" }.into())),
            needs.packs.then(|| Ok("--overcommit".into())),
        ];
        self.layout(nodes.to_string()).into_iter().chain(options).flatten().collect()
    }

    /// An error names the setting that is wrong.
    pub fn render(&self) -> Result<String, String> {
        let profile = self.profile;
        let mut lines = vec!["#!/bin/bash".to_owned()];
        let share = match self.allocation {
            Some(allocation) => words(self.share_of(allocation)?),
            None => {
                lines.extend(self.directives()?.iter().map(|option| format!("#SBATCH {option}")));
                // From 22.05 on, srun does not take this over from its job.
                r#"--cpus-per-task="${SLURM_CPUS_PER_TASK:-1}""#.into()
            }
        };
        // As a directive, this would get a range of nodes its fewest.
        let share = if self.needs.packs { share } else { format!("--ntasks-per-node=1 {share}") };
        let export = |name, value: &OsStr| format!("export {name}={}", quoted(value));
        lines.extend([
            String::new(),
            "set -e".into(),
            "trap '' USR1".into(),
            r#"trap 'echo "oarlock: status $? from: $BASH_COMMAND" >&2' ERR"#.into(),
            format!("cd {}", quoted(self.directory)),
        ]);
        lines.push(export(variables::STORE, self.store.place.to_string().as_ref()));
        lines.push(export(variables::ON, self.profile_name.as_ref()));
        lines.extend(profile.setup.iter().map(|line| line.replace("\r\n", "\n").trim_end().to_owned()));
        lines.extend(
            profile.venv.iter().map(|venv| format!("export PATH={}:\"$PATH\"", quoted(venv.join("bin")))),
        );

        let (outside, inside) = self.pythons();
        let mut steward = format!("exec {} -P -m oarlock batch \"$@\"", quoted(outside));
        steward += if self.allocation.is_some() { " --within" } else { "" };
        steward.extend(profile.idle_requeues.map(|count| format!(" --idle-requeues={count}")));
        let each_node = [
            format!(
                "--each-node srun {share} --export=ALL --input=all --kill-on-bad-exit=1 --wait=0 --quiet"
            ),
            words(&profile.srun),
            words(&profile.container),
            format!("{} -P -m oarlock node ';'", quoted(inside)),
        ];
        let each_node =
            each_node.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" \\\n    ");
        let parts = match self.work {
            Work::Tasks(file, _) => vec![steward, each_node, format!("--tasks {}", quoted(file))],
            Work::Launch(args) => vec![steward, each_node, format!("-- launch {}", words(args))],
            Work::Drive => vec![format!("{steward} --drive {}", quoted(self.python))],
        };
        lines.push(parts.join(" \\\n  "));
        Ok(lines.join("\n") + "\n")
    }

    /// The steward's, which must have Slurm's commands, and the ranks'.
    fn pythons(&self) -> (PathBuf, PathBuf) {
        let named =
            self.profile.python.clone().or(self.profile.venv.as_ref().map(|venv| venv.join("bin/python")));
        match (self.profile.container.is_empty(), named) {
            (true, Some(named)) => (named.clone(), named),
            (true, None) => (self.python.into(), self.python.into()),
            (false, named) => (self.python.into(), named.unwrap_or("python3".into())),
        }
    }
}

impl Allocation {
    /// For each node. A gang that names no number gets all.
    pub fn cpus_for(&self, needs: &Needs) -> u32 {
        let most = match needs.packs {
            true => (self.cpus_per_node / needs.max_nodes.div_ceil(self.nodes)).max(1),
            false => self.cpus_per_node,
        };
        needs.cpus.unwrap_or(if needs.is_gang { most } else { 1 }).min(most)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn bash_reads_any_word_back() {
        let mut random = fastrand::Rng::with_seed(7);
        let awkward = b"'\"\\$`\n\r\t !#;*~ab0\xff\xc3\xa9\x01";
        let mut word = || {
            OsString::from_vec(
                (0..random.usize(..6)).map(|_| awkward[random.usize(..awkward.len())]).collect(),
            )
        };
        let all: Vec<_> = (0..2000).map(|_| word()).collect();
        let line = format!("printf '%s\\0' {}", words(&all));
        assert!(!line.contains(['\n', '\r']));
        let printed = std::process::Command::new("bash").args(["-c", &line]).output().unwrap().stdout;
        assert_eq!(
            printed,
            all.iter().flat_map(|word| [word.as_bytes(), b"\0"].concat()).collect::<Vec<_>>()
        );
    }
}
