//! An upstream behind https. Only on Linux does a variable name the certificates to trust.

use std::sync::Arc;

use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::prelude::*;

/// Puts TLS in front of the stand-in. Returns its URL, and its certificate.
async fn front(rig: &Rig) -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key.into())
        .unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let behind = rig.upstream.server.url.replace("http://", "");
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            let mut plain = TcpStream::connect(&behind).await.unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut plain).await
            });
        }
    });
    (url, made.cert.pem())
}

async fn run_trusting(rig: Rig, url: &str, certificate: &str) -> Rig {
    let mut command = rig.command(BINARY);
    command
        .env("SSL_CERT_FILE", rig.write("trusted.pem", certificate))
        .args(["--upstream", url]);
    rig.run_as(&mut command).await
}

#[tokio::test]
async fn large_requests_and_streams_pass_whole() {
    let rig = Rig::prepare("");
    let (url, certificate) = front(&rig).await;
    let rig = run_trusting(rig, &url, &certificate).await;
    // The start-up check sends an https upstream an empty chat, which must not be taken for the last request.
    rig.until_logged("pictures: kept in").await;
    let long = "word ".repeat(1_000_000);
    for request in [streamed, whole] {
        let chat = [user(&long), assistant("Yes."), user("draw a fox")];
        let answer = rig.send(&request(&chat)).await.whole("stop");
        assert!(answer.text.ends_with("Here you are."));
        assert!(rig.upstream.last().messages()[0]["content"] == long);
    }
}

#[tokio::test]
async fn a_certificate_that_is_not_trusted_gets_no_request() {
    let rig = Rig::prepare("");
    let (url, _) = front(&rig).await;
    let (_, another) = front(&rig).await;
    let rig = run_trusting(rig, &url, &another).await;
    let answer = rig.say("hi").await;
    assert_eq!(answer.status, 502);
    assert_has(answer.raw, &["certificate"]);
    assert!(rig.upstream.take().is_empty());
}
