//! AWS's standard settings. `object_store` reads the variables; this adds the profile files.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use oarlock_os::variable;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::{ClientConfigKey, CredentialProvider};
use parking_lot::Mutex;
use serde::Deserialize;

/// With any of these set, `object_store` knows where credentials come from.
const CREDENTIAL_VARIABLES: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
];
const RENEW_AHEAD: SignedDuration = SignedDuration::from_mins(5);

struct Profile {
    name: String,
    settings: HashMap<String, String>,
}

impl Profile {
    fn read() -> io::Result<Self> {
        let chosen = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
        let name = chosen.clone().unwrap_or("default".into());
        let (mut settings, mut found) = (HashMap::new(), false);
        for (setting, default) in
            [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
        {
            let usual = || std::env::home_dir().unwrap_or_default().join(".aws").join(default);
            let file = variable(setting).map_or_else(usual, PathBuf::from);
            let text = super::absent_is_none(fs_err::read_to_string(&file))?.unwrap_or_default();
            let literal =
                ini::ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
            let sections = ini::Ini::load_from_str_opt(text.trim_start_matches('\u{feff}'), literal)
                .map_err(|error| io::Error::other(format!("{}:{error}", file.display())))?;
            let mut take = |title: &str, settings: &mut HashMap<String, String>| {
                let section = sections.section(Some(title));
                found |= section.is_some();
                settings
                    .extend(section.iter().flat_map(|each| each.iter()).map(|(k, v)| (k.into(), v.into())));
            };
            take(&name, &mut settings);
            take(&format!("profile {name}"), &mut settings);
            let services =
                settings.get("services").and_then(|name| sections.section(Some(format!("services {name}"))));
            // A service's settings are indented below its name.
            let of_s3 =
                services.iter().flat_map(|each| each.iter()).skip_while(|(key, _)| *key != "s3").skip(1);
            let of_s3: Vec<_> = of_s3.take_while(|(_, value)| !value.is_empty()).collect();
            settings.extend(of_s3.into_iter().map(|(key, value)| (key.into(), value.into())));
        }
        if chosen.is_some() && !found {
            return Err(io::Error::other(format!(
                "AWS_PROFILE is {name:?}, and AWS's settings files have no such profile"
            )));
        }
        Ok(Self { name, settings })
    }

    fn get(&self, key: &str) -> Option<String> {
        self.settings.get(key).cloned()
    }

    fn endpoint(&self) -> Option<String> {
        let variables = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
        variables.into_iter().find_map(variable).or_else(|| self.get("endpoint_url"))
    }

    /// The command that prints this profile's credentials, unless the files hold them.
    fn credential_command(&self) -> Option<Vec<String>> {
        if ["role_arn", "sso_session", "sso_start_url", "login_session"]
            .iter()
            .any(|key| self.get(key).is_some())
        {
            let words =
                ["aws", "configure", "export-credentials", "--format", "process", "--profile", &self.name];
            return Some(words.map(String::from).into());
        }
        shlex::split(&self.get("credential_process").filter(|_| self.get("aws_access_key_id").is_none())?)
    }
}

pub(crate) fn endpoint() -> io::Result<Option<String>> {
    Ok(Profile::read()?.endpoint())
}

/// The endpoint and the region that this process would use. Neither is a secret.
pub fn s3_whereabouts() -> io::Result<[Option<String>; 2]> {
    let profile = Profile::read()?;
    let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
    Ok([profile.endpoint(), region.or(profile.get("region"))])
}

pub(super) fn builder() -> io::Result<AmazonS3Builder> {
    let (profile, mut builder) = (Profile::read()?, AmazonS3Builder::from_env());
    if let Some(endpoint) = profile.endpoint() {
        let is_plain = endpoint.starts_with("http://");
        // A small image has no certificates, and the client would not start without.
        if is_plain && variable("AWS_ACCESS_KEY_ID").is_some() {
            builder = builder.with_config(Key::Client(ClientConfigKey::NoSystemCertificates), "true");
        }
        builder = builder.with_allow_http(is_plain).with_endpoint(endpoint);
    }
    if let Some(region) = profile.get("region").filter(|_| builder.get_config_value(&Key::Region).is_none()) {
        builder = builder.with_region(region);
    }
    if CREDENTIAL_VARIABLES.into_iter().any(|name| variable(name).is_some()) {
        return Ok(builder);
    }
    if let Some(command) = profile.credential_command() {
        return Ok(builder.with_credentials(Arc::new(FromCommand { command, last: Mutex::default() })));
    }
    let keys = [
        (Key::AccessKeyId, "aws_access_key_id"),
        (Key::SecretAccessKey, "aws_secret_access_key"),
        (Key::Token, "aws_session_token"),
    ];
    let asks_no_instance =
        variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if profile.get(keys[0].1).is_none() && asks_no_instance {
        let remedy = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";
        return Err(io::Error::other(format!("there are no credentials for S3; {remedy}")));
    }
    let given = keys.into_iter().filter_map(|(key, setting)| Some((key, profile.get(setting)?)));
    Ok(given.fold(builder, |builder, (key, value)| builder.with_config(key, value)))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Printed {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<Timestamp>,
}

#[derive(Debug)]
struct FromCommand {
    command: Vec<String>,
    last: Mutex<Option<(Arc<AwsCredential>, Timestamp)>>,
}

impl FromCommand {
    fn current(&self) -> io::Result<Arc<AwsCredential>> {
        let mut last = self.last.lock();
        if let Some((credential, _)) =
            last.as_ref().filter(|(_, until)| *until > Timestamp::now() + RENEW_AHEAD)
        {
            return Ok(credential.clone());
        }
        let program = self.command.first().map_or("", String::as_str);
        let failed = |why: &str| io::Error::other(format!("`{program}` gave no credentials: {}", why.trim()));
        let mut command = Command::new(program);
        command
            .args(self.command.iter().skip(1))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| failed(&error.to_string()))?;
        let errors = child.stderr.take().map(|pipe| std::thread::spawn(|| io::read_to_string(pipe)));
        let printed = child.stdout.take().map(serde_json::from_reader::<_, Printed>).and_then(Result::ok);
        let complaint = errors.and_then(|reading| reading.join().ok()?.ok()).unwrap_or_default();
        // Drivers and agents reap all their children, so the status may be gone.
        child.wait().ok();
        let printed = printed.ok_or_else(|| failed(&complaint))?;
        let credential = AwsCredential {
            key_id: printed.access_key_id,
            secret_key: printed.secret_access_key,
            token: printed.session_token,
        };
        Ok(last.insert((Arc::new(credential), printed.expiration.unwrap_or(Timestamp::MAX))).0.clone())
    }
}

#[async_trait::async_trait]
impl CredentialProvider for FromCommand {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.current().map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}
