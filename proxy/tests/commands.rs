//! What the commands do with no cluster, no proxy and no privileges.

#![cfg(test)]

use std::process::Command;

use serde_json::Value;

const SERVICES: &str = "
kind: Service
metadata:
  name: web
  annotations: {portway.dev/vip: 192.0.2.1, portway.dev/backends: '198.51.100.1 weight=3, 198.51.100.2'}
spec: {ports: [{port: 80}]}
---
kind: Service
metadata: {name: empty}
spec: {clusterIP: 192.0.2.2, ports: [{port: 80}]}
";

/// Runs a shell line in which `portway` and `$FILE` are at hand; returns its code and all output.
fn shell(line: &str) -> (i32, String) {
    let file = tempfile::NamedTempFile::with_suffix(".yaml").unwrap();
    std::fs::write(&file, SERVICES).unwrap();
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("exec 2>&1; PATH=${{PORTWAY%/*}}:$PATH; {line}"),
    ]);
    command.env("PORTWAY", env!("CARGO_BIN_EXE_portway"));
    command.env("FILE", file.path()).env("TERM", "xterm");
    let output = command.env_remove("NO_COLOR").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn explain_works_from_files_and_its_exit_code_tells_the_result() {
    for (target, code, words) in [
        ("192.0.2.1:80", 0, "198.51.100.1:80   75%"),
        ("default/empty", 3, "REFUSED"),
        ("192.0.2.1:81", 4, "which has 80/TCP"),
        ("192.0.2.1", 2, "expected an address with its port"),
        ("default/web -f /nonexistent", 1, "/nonexistent"),
    ] {
        let (found, text) = shell(&format!("portway explain -f $FILE {target}"));
        assert!(found == code && text.contains(words), "{found}: {text}");
    }
}

#[test]
fn colour_is_for_terminals_only() {
    let explain = "portway explain default/web -f $FILE";
    let on_terminal = format!("script -qec '{explain}' /dev/null");
    let is_coloured = |line: &str| {
        let (code, text) = shell(line);
        assert_eq!(code, 0, "{text}");
        text.contains('\x1b')
    };
    assert!(is_coloured(&on_terminal));
    assert!(!is_coloured(&format!("NO_COLOR=1 {on_terminal}")));
    assert!(!is_coloured(explain));
}

#[test]
fn a_fatal_error_follows_the_logging_format() {
    for line in ["--cluster-cidr=nonsense", "plan -f /nonsense"] {
        let (code, text) = shell(&format!("portway --logging-format=json {line}"));
        let entry: Value = serde_json::from_str(&text).unwrap();
        assert!(
            code == 1 && entry["err"].to_string().contains("nonsense"),
            "{text}"
        );
    }
}

#[test]
fn bash_completes_a_command() {
    let complete = "COMP_WORDS=(portway exp) COMP_CWORD=1; _portway portway exp; echo $COMPREPLY";
    let line = format!("(portway completions bash; echo '{complete}') | bash");
    assert_eq!(shell(&line), (0, "explain\n".into()));
}
