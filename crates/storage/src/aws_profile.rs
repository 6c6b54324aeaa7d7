//! The keys and region in `~/.aws`, which `object_store` does not read.

use std::path::PathBuf;
use std::{env, fs};

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

/// The environment wins, as in AWS's own tools.
pub fn apply(mut builder: AmazonS3Builder) -> AmazonS3Builder {
    let profile = env::var("AWS_PROFILE").unwrap_or_else(|_| "default".into());
    let read = |variable, name| {
        let path = env::var_os(variable)
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".aws").join(name)));
        path.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default()
    };
    let files = [read("AWS_SHARED_CREDENTIALS_FILE", "credentials"), read("AWS_CONFIG_FILE", "config")];
    let has_identity = [Key::AccessKeyId, Key::WebIdentityTokenFile]
        .iter()
        .any(|key| builder.get_config_value(key).is_some());
    for (name, value) in files.iter().flat_map(|text| settings(text, &profile)) {
        let key = match name {
            "aws_access_key_id" if !has_identity => Key::AccessKeyId,
            "aws_secret_access_key" if !has_identity => Key::SecretAccessKey,
            "aws_session_token" if !has_identity => Key::Token,
            "region" => Key::Region,
            "endpoint_url" => Key::Endpoint,
            _ => continue,
        };
        if builder.get_config_value(&key).is_none() {
            builder = builder.with_config(key, value);
        }
    }
    builder
}

fn settings<'a>(text: &'a str, profile: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let mut is_wanted = false;
    text.trim_start_matches('\u{feff}').lines().filter_map(move |line| {
        if let Some((section, _)) = line.trim().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_wanted = section.strip_prefix("profile ").unwrap_or(section).trim() == profile;
        }
        line.split_once('=').filter(|_| is_wanted).map(|(name, value)| (name.trim(), value.trim()))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_chosen_profile_is_read() {
        let text = "[default]\r\nregion = a\r\n[profile work]\r\nregion=b\r\naws_session_token = x==\r\n[other]\nregion=c";
        let found: Vec<_> = super::settings(text, "work").collect();
        assert_eq!(found, [("region", "b"), ("aws_session_token", "x==")]);
    }
}
