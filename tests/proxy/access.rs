//! Keys, origins and host names.

use crate::prelude::*;

#[tokio::test]
async fn with_keys_everything_but_pictures_and_health_needs_one_and_it_is_not_passed_on() {
    let rig = Rig::start("api_keys = ['owner-key', 'guest-key']").await;
    for path in ["/v1/models", "/ui", "/drawthru/", "/drawthru/metrics", "/drawthru/check", "/drawthru/off/v1/models"] {
        assert_eq!(
            (status_of(rig.get(path)).await, status_of(rig.get(path).bearer_auth("owner")).await),
            (401, 401),
            "{path}"
        );
    }
    let chat = || rig.post(CHAT, &whole(&[user("draw a fox")]));
    for request in [
        chat().bearer_auth("guest-key"),
        chat().header("x-api-key", "guest-key"),
        chat().basic_auth("me", Some("guest-key")),
    ] {
        rig.fetch(answer_to(request).await.link()).await;
        assert_lacks(format!("{:?}", rig.upstream.last().headers), &["authorization", "x-api-key"]);
    }
    assert_eq!(status_of(rig.get("/drawthru/health")).await, 200);
    assert_eq!(status_of(rig.get("/logs").bearer_auth("guest-key")).await, 403);
    assert_eq!(status_of(rig.get("/logs").bearer_auth("owner-key")).await, 200);
    assert_lacks(rig.log(), &["-key"]);
}

#[tokio::test]
async fn a_foreign_page_may_bring_a_key_but_not_borrow_the_browsers() {
    let rig = Rig::start("api_keys = ['k']").await;
    let foreign = || rig.get("/v1/models").header("origin", "https://chat.example");
    assert_eq!(
        foreign().bearer_auth("k").send().await.unwrap().headers()["access-control-allow-origin"],
        "https://chat.example"
    );
    assert_eq!(status_of(foreign().basic_auth("", Some("k"))).await, 403);
}

#[tokio::test]
async fn the_upstreams_key_replaces_the_clients() {
    let rig = Rig::start("upstream.api_key = 'ours'").await;
    status_of(rig.get("/x").bearer_auth("theirs").header("x-api-key", "theirs")).await;
    let headers = rig.upstream.last().headers;
    assert!(headers["authorization"] == "Bearer ours" && !headers.contains_key("x-api-key"));
}

#[tokio::test]
async fn without_keys_foreign_origins_and_public_hosts_are_refused() {
    let rig = Rig::start("public_url = 'https://draw.example'\nallowed_origins = ['https://Chat.example/']").await;
    let origins = [
        "http://localhost:3000",
        "http://[::1]:1",
        "tauri://localhost",
        "chrome-extension://abc",
        "https://chat.example",
        "https://draw.example",
    ];
    let hosts =
        ["10.0.0.5:8190", "[fe80::1]:80", "box", "box.local", "Box.LAN:1", "host.docker.internal", "draw.example"];
    for (name, value) in origins.map(|origin| ("origin", origin)).into_iter().chain(hosts.map(|host| ("host", host))) {
        assert_eq!(status_of(rig.get("/v1/models").header(name, value)).await, 200, "{value}");
    }
    assert_eq!(
        status_of(rig.get("/v1/models").header("host", "box.lan:1").header("origin", "http://box.lan:1")).await,
        200
    );
    let refused = [
        ("origin", "https://evil.example", "allowed_origins"),
        ("origin", "http://localhost.evil.example", "allowed_origins"),
        ("origin", "null", "allowed_origins"),
        ("sec-fetch-site", "cross-site", "allowed_origins"),
        ("host", "evil.example", "public_url"),
        ("host", "127.0.0.1.evil.example.", "public_url"),
    ];
    for (name, value, setting) in refused {
        let response = rig.post(CHAT, &whole(&[user("hi")])).header(name, value).send().await.unwrap();
        assert!(response.status() == 403 && !response.headers().contains_key("access-control-allow-origin"), "{value}");
        assert_has(response.text().await.unwrap(), &[setting]);
    }
    assert!(rig.upstream.take().is_empty());
}

#[tokio::test]
async fn preflights_are_ours_to_answer() {
    let rig = Rig::start("").await;
    let preflight = |origin| {
        let request = rig.http.request(reqwest::Method::OPTIONS, rig.url(CHAT)).header("origin", origin);
        request
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization")
    };
    let response = preflight("http://localhost:3000").send().await.unwrap();
    assert_has(format!("{:?}", response.headers()), &["http://localhost:3000", "authorization", "POST"]);
    assert!(status_of(preflight("https://evil.example")).await == 403 && rig.upstream.take().is_empty());
}
