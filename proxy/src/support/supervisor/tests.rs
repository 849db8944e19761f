use std::{future::pending, process::Command, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
};

use super::*;
use crate::monitoring::http::server;

/// The supervisor belongs to the whole process, so the calling test runs again in one of its own.
fn alone(test: impl Future<Output = ()>) {
    const MARK: &str = "PORTWAY_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let test = async { tokio::time::timeout(Duration::from_secs(30), test).await };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(test)));
        assert!(matches!(outcome, Ok(Ok(()))));
        return;
    }
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread.name().unwrap()]);
    let output = command.env(MARK, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{text}");
}

/// Requires that what `start` does ends a command which would otherwise run for ever.
async fn is_fatal<T>(words: &str, start: impl FnOnce() -> T) {
    let outcome = supervise(async {
        let _started = start();
        pending().await
    });
    let message = outcome.await.unwrap_err().to_string();
    println!("expected {words:?} in {message:?}");
    assert!(message.contains(words));
}

#[test]
fn a_panic_anywhere_is_fatal() {
    alone(async {
        is_fatal("a task", || tokio::spawn(async { panic!("a task") })).await;
        is_fatal("a thread", || std::thread::spawn(|| panic!("a thread"))).await;
        is_fatal("a job", || tokio::task::spawn_blocking(|| panic!("a job"))).await;
        is_fatal("the engine", || panic!("the engine")).await;
    });
}

#[test]
fn an_essential_task_may_be_stopped_but_may_not_end() {
    alone(async {
        is_fatal("the watch ended unexpectedly", || {
            Essential::spawn("the watch", async {})
        })
        .await;
        let stopped = supervise(async {
            let (running, gone) = oneshot::channel::<()>();
            drop(Essential::spawn("a probe", async {
                let _running = running;
                pending().await
            }));
            gone.await.unwrap_err();
            Essential::spawn("the next", async {}).detach();
            pending().await
        });
        let message = stopped.await.unwrap_err().to_string();
        assert!(message.starts_with("the next ended"));
    });
}

#[test]
fn a_panic_while_serving_one_client_is_not_fatal() {
    let serve = async {
        let listener = server::bind(([127, 0, 0, 1], 0).into())?;
        let address = listener.local_addr()?;
        let answer = |request: server::Request| async move {
            assert_eq!(request.uri().path(), "/good");
            server::text(http::StatusCode::OK, "fine")
        };
        tokio::spawn(async move { server::Server::default().run(listener, answer).await });
        for (path, is_answered) in [("/bad", false), ("/good", true)] {
            let (mut stream, mut reply) = (TcpStream::connect(address).await?, String::new());
            let request = format!("GET {path} HTTP/1.0\r\n\r\n");
            stream.write_all(request.as_bytes()).await?;
            stream.read_to_string(&mut reply).await?;
            assert_eq!(reply.ends_with("fine"), is_answered);
        }
        assert_eq!(contain(|| panic!("a query")), None::<()>);
        assert_eq!(*FAILURE.borrow(), None);
        Ok(())
    };
    alone(async { supervise(serve).await.unwrap() });
}
