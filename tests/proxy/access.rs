//! Keys, origins and host names.

use crate::prelude::*;

#[tokio::test]
async fn with_keys_everything_but_pictures_and_health_needs_one_and_it_is_not_passed_on() {
    let rig = Rig::start("api_keys = ['owner-key', 'guest-key']").await;
    for path in [
        "/v1/models",
        "/ui",
        "/drawthru/",
        "/drawthru/metrics",
        "/drawthru/check",
        "/drawthru/off/v1/models",
    ] {
        assert_eq!(
            (
                status_of(rig.get(path)).await,
                status_of(rig.get(path).bearer_auth("owner")).await
            ),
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
        assert_lacks(
            format!("{:?}", rig.upstream.last().headers),
            &["authorization", "x-api-key"],
        );
    }
    assert_eq!(status_of(rig.get("/drawthru/health")).await, 200);
    for path in ["/logs", "/drawthru/check"] {
        assert_eq!(status_of(rig.get(path).bearer_auth("guest-key")).await, 403);
        assert_eq!(status_of(rig.get(path).bearer_auth("owner-key")).await, 200);
    }
    assert_lacks(rig.log(), &["-key"]);
}

#[tokio::test]
async fn a_foreign_page_may_bring_a_key_but_not_borrow_the_browsers() {
    let rig = Rig::start("api_keys = ['k']").await;
    let foreign = || {
        rig.get("/v1/models")
            .header("origin", "https://chat.example")
    };
    assert_eq!(
        foreign().bearer_auth("k").send().await.unwrap().headers()["access-control-allow-origin"],
        "https://chat.example"
    );
    assert_eq!(status_of(foreign().basic_auth("", Some("k"))).await, 403);
}

#[tokio::test]
async fn the_upstreams_key_replaces_the_clients() {
    let rig = Rig::start("upstream.api_key = 'ours'").await;
    status_of(
        rig.get("/x")
            .bearer_auth("theirs")
            .header("x-api-key", "theirs"),
    )
    .await;
    let headers = rig.upstream.last().headers;
    assert!(headers["authorization"] == "Bearer ours" && !headers.contains_key("x-api-key"));
}

#[tokio::test]
async fn without_keys_foreign_origins_and_public_hosts_are_refused() {
    let rig = Rig::start(
        "allow_anonymous = true\npublic_url = 'https://draw.example'\nallowed_origins = ['https://Chat.example/']",
    )
    .await;
    let origins = [
        "http://localhost:3000",
        "http://[::1]:1",
        "tauri://localhost",
        "chrome-extension://abc",
        "https://chat.example",
        "https://draw.example",
    ];
    let hosts = [
        "10.0.0.5:8190",
        "[fe80::1]:80",
        "box",
        "box.local",
        "Box.LAN:1",
        "host.docker.internal",
        "draw.example",
    ];
    for (name, value) in origins
        .map(|origin| ("origin", origin))
        .into_iter()
        .chain(hosts.map(|host| ("host", host)))
    {
        assert_eq!(
            status_of(rig.get("/v1/models").header(name, value)).await,
            200,
            "{value}"
        );
    }
    assert_eq!(
        status_of(
            rig.get("/v1/models")
                .header("host", "box.lan:1")
                .header("origin", "http://box.lan:1")
        )
        .await,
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
        let response = rig
            .post(CHAT, &whole(&[user("hi")]))
            .header(name, value)
            .send()
            .await
            .unwrap();
        assert!(
            response.status() == 403
                && !response
                    .headers()
                    .contains_key("access-control-allow-origin"),
            "{value}"
        );
        assert_has(response.text().await.unwrap(), &[setting]);
    }
    assert!(rig.upstream.take().is_empty());
}

#[tokio::test]
async fn preflights_are_ours_to_answer() {
    let rig = Rig::start("").await;
    let preflight = |origin| {
        let request = rig
            .http
            .request(reqwest::Method::OPTIONS, rig.url(CHAT))
            .header("origin", origin);
        request
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization")
    };
    let response = preflight("http://localhost:3000").send().await.unwrap();
    assert_has(
        format!("{:?}", response.headers()),
        &["http://localhost:3000", "authorization", "POST"],
    );
    assert!(
        status_of(preflight("https://evil.example")).await == 403 && rig.upstream.take().is_empty()
    );
}

#[tokio::test]
async fn a_key_that_cannot_chat_cannot_draw() {
    let guarded_everywhere: &[&str] = &[];
    for open_paths in [
        guarded_everywhere,
        &["/v1/models"],
        &["/v1/models", "/running"],
    ] {
        let rig = Rig::prepare("draw.skip_models = ['m']");
        rig.upstream.setup().key = Some("right");
        rig.upstream.setup().open_paths = open_paths;
        let rig = rig.run().await;
        let requests = || {
            let chats = ["hi", "/draw a fox", "/image a fox"]
                .map(|text| rig.post(CHAT, &streamed(&[user(text)])));
            chats
                .into_iter()
                .chain([rig.post("/v1/images/generations", &json!({"prompt": "a fox"}))])
        };
        for (key, status, drawn) in [("wrong", 401, 0), ("right", 200, 3), ("wrong", 401, 3)] {
            for request in requests() {
                assert_eq!(
                    answer_to(request.bearer_auth(key)).await.status,
                    status,
                    "{open_paths:?}"
                );
            }
            assert_eq!(rig.comfy.world().graphs.len(), drawn);
        }
        rig.upstream.server.kill();
        assert_eq!(rig.say("/draw a fox").await.status, 502);
    }
}

#[tokio::test]
async fn arriving_from_the_internet_needs_keys_or_leave_but_a_picture_does_not() {
    let arrivals = [
        ("host", "draw.example"),
        ("x-forwarded-host", "box.lan, Other.Example:443"),
        ("forwarded", "for=10.0.0.1;Host=\"other.example\""),
        ("forwarded", "for=\"[2001:db8::1]:80\""),
        ("x-forwarded-for", "10.0.0.1, 203.0.113.7"),
        ("x-real-ip", "2001:db8::1"),
    ];
    let settings = "public_url = 'https://draw.example'\nupstream.api_key = 'ours'";
    let closed = Rig::start(settings).await;
    let open = Rig::start(&format!("allow_anonymous = true\n{settings}")).await;
    let picture = closed
        .say("/draw a fox")
        .await
        .link()
        .replace("https://draw.example", "");
    for (name, value) in arrivals {
        let refusal = answer_to(closed.post(CHAT, &whole(&[user("hi")])).header(name, value)).await;
        assert!(
            refusal.status == 403 && refusal.raw.contains("allow_anonymous"),
            "{value}"
        );
        assert_eq!(
            status_of(closed.get(&picture).header(name, value)).await,
            200
        );
        assert_eq!(
            status_of(open.get("/v1/models").header(name, value)).await,
            200
        );
    }
    assert!(closed.upstream.take().is_empty());
    let from_home = closed
        .get("/v1/models")
        .header("x-forwarded-host", "box.lan")
        .header("x-forwarded-for", "192.168.1.9");
    assert_eq!(status_of(from_home).await, 200);
    assert_has(
        closed.cli(&["check"]).1,
        &["only pictures are served under draw.example"],
    );
}

#[tokio::test]
async fn a_foreign_page_may_link_to_a_page_but_not_to_an_action() {
    let rig = Rig::start("upstream.api_key = 'ours'").await;
    let visits: [&[(&str, &str)]; 2] = [
        &[
            ("sec-fetch-site", "cross-site"),
            ("sec-fetch-dest", "document"),
        ],
        &[
            ("user-agent", "Mozilla/5.0"),
            ("referer", "http://evil.example/page"),
        ],
    ];
    for headers in visits {
        let visit = |path| {
            status_of(
                headers
                    .iter()
                    .fold(rig.get(path), |request, (name, value)| {
                        request.header(*name, *value)
                    }),
            )
        };
        for path in [
            "/unload",
            "/upstream/m/",
            "/props?model=m",
            "/?q=hi",
            "/drawthru/check",
        ] {
            assert_eq!(visit(path).await, 403, "{path}");
        }
        assert!(rig.upstream.take().is_empty());
        assert_eq!([visit("/ui/").await, visit("/drawthru/").await], [200, 200]);
        rig.upstream.take();
    }
    assert_eq!(
        status_of(rig.get("/unload").header("sec-fetch-site", "none")).await,
        200
    );
}

#[tokio::test]
async fn a_link_under_another_key_gives_the_picture_but_not_its_makers_words() {
    for settings in ["api_keys = ['owner', 'maker', 'other']", ""] {
        let rig = Rig::start(settings).await;
        let prompt = format!("a fox {} PRIVATE", "on a hill ".repeat(10));
        let function =
            json!({"name": "draw_picture", "arguments": json!({"prompt": prompt}).to_string()});
        let call = json!({"tool_calls": [{"index": 0, "extra_content": {"s": "SIGNED"}, "function": function}]});
        rig.upstream.first_round(move |_| {
            Reply::sse(stream(
                [json!({"reasoning_content": "THOUGHT"}), call.clone()],
                "tool_calls",
            ))
        });
        let picture = answer_to(rig.post(CHAT, &streamed(&[user("x")])).bearer_auth("maker"))
            .await
            .text;
        rig.upstream.script(obliging);
        let seen_under = async |key: &str| {
            let chat = streamed(&[user("x"), assistant(&picture), user("y")]);
            answer_to(rig.post(CHAT, &chat).header("x-api-key", key)).await;
            rig.upstream.last()
        };
        let words = ["THOUGHT", "SIGNED", "PRIVATE"];
        assert_has(seen_under("maker").await.text(), &words);
        let seen = seen_under("other").await;
        assert_lacks(seen.text(), &words);
        assert_eq!(
            (&*seen.roles(), seen.images().len()),
            ("user assistant tool assistant user", 1)
        );
    }
}
