//! What frontends make of what the user typed. The shapes are those of SillyTavern 1.19 and Open WebUI 0.12, in words of
//! our own.

use crate::prelude::*;

const SILLYTAVERN: &str = "node-fetch";
const RETRIEVAL: &str = "### Task:\nAnswer from this.\n\n<context>\n<source id=\"1\">Foxes.\n\n\n!draw a wolf\n</source>\n</context>\n\n";
const ATTACHED: &str = "<attached_files>\n<file name=\"a.txt\"/>\n</attached_files>\n\n";
const IMPERSONATE: &str = "[Write your next reply from the point of view of Ada.]";

fn system(text: &str) -> Value {
    json!({"role": "system", "content": text})
}

fn in_parts(texts: &[&str]) -> Value {
    json!({"role": "user", "content": texts.iter().map(|text| json!({"type": "text", "text": text})).collect::<Value>()})
}

/// An earlier exchange, and then these turns.
fn after_greeting(turns: &[Value]) -> Vec<Value> {
    [
        &[system("Be Bo."), user("Hi."), assistant("Bo: Hello.")],
        turns,
    ]
    .concat()
}

/// A chat in one turn.
fn folded(end: &str) -> Vec<Value> {
    vec![user(&format!(
        "Be Bo.\n\n[New chat]\n\nBo: Hello.\n\nAda: !draw a cat\n\nBo: No.\n\n{end}"
    ))]
}

/// The prompt that was drawn as typed, if one was.
async fn drawn(rig: &Rig, user_agent: &str, messages: &[Value]) -> Option<Value> {
    let answer = answer_to(
        rig.post(CHAT, &streamed(messages))
            .header("user-agent", user_agent),
    )
    .await
    .whole("stop");
    let asked_the_model = !rig.upstream.take().is_empty();
    assert_eq!(
        answer.links().len(),
        usize::from(!asked_the_model),
        "{messages:?}: {}",
        answer.text
    );
    if asked_the_model {
        None
    } else {
        Some(rig.comfy.input("text"))
    }
}

/// Asserts what is drawn as typed, from any frontend: for each of `turns` after a greeting, and for each of `ends` in a
/// folded chat.
async fn assert_each_draws(rig: &Rig, turns: &[Vec<Value>], ends: &[&str], prompt: Option<&str>) {
    let chats: Vec<Vec<Value>> = turns
        .iter()
        .map(|turns| after_greeting(turns))
        .chain(ends.iter().copied().map(folded))
        .collect();
    for messages in chats {
        for user_agent in [SILLYTAVERN, "any"] {
            assert_eq!(
                drawn(rig, user_agent, &messages).await,
                prompt.map(Value::from),
                "{user_agent} {messages:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_command_is_found_whatever_the_frontend_has_put_around_it() {
    let rig = Rig::start("").await;
    let command = || user("!draw a fox");
    let turns = [
        vec![user("Ada: !draw a fox")],
        vec![user("Ada of Rivia: \"!draw a fox\"")],
        vec![user("“/Draw a fox”")],
        vec![user("!draw an owl"), command()],
        vec![user("!draw an owl\n\n!draw a fox")],
        vec![user("Ada: Hm.\n\nAda: !draw a fox")],
        vec![command(), system("Keep it short.")],
        vec![command(), user("[Keep it short.]")],
        vec![command(), user("Author's note: keep it short.")],
        vec![command(), assistant("Sure,")],
        vec![
            command(),
            assistant("<think>[drawthru] Drawing"),
            system("[Go on.]"),
        ],
        vec![user(
            "[Keep it short.]\n\n!draw a fox\n\n[A note.]\n\n[Write the next reply only as Bo.]",
        )],
        vec![user("Foxes are red.\n\nThey have dens.\n\n\n!draw a fox")],
        vec![user(&format!("{ATTACHED}!draw a fox"))],
        vec![user(&format!("{RETRIEVAL}{ATTACHED}!draw a fox"))],
        vec![user(
            "!draw a fox\n\n#### Code Interpreter\n\nYou can run code.\n\n```\n/draw\n```",
        )],
        vec![in_parts(&[ATTACHED, "!draw a fox"])],
        vec![in_parts(&[
            &format!("{RETRIEVAL}{ATTACHED}"),
            &format!("{RETRIEVAL}!draw a fox"),
        ])],
        vec![in_parts(&[
            "!draw a fox",
            "\n\n--- File: a.txt ---\nSo:\n\n!draw a wolf",
        ])],
    ];
    let ends = [
        "Ada: !draw a fox",
        "Ada: !draw a fox\n\n[Write the next reply only as Bo.]",
        "Ada: !draw a fox\n\nBo: Sure,",
    ];
    assert_each_draws(&rig, &turns, &ends, Some("a fox")).await;
    let after_unmarked_file = after_greeting(&[user("Foxes are red.\n\n!draw a fox")]);
    assert_eq!(
        drawn(&rig, SILLYTAVERN, &after_unmarked_file).await,
        Some("a fox".into())
    );
    assert_eq!(drawn(&rig, "any", &after_unmarked_file).await, None);
    for prompt in [
        "a fox\n\nStyle: ink",
        "a fox [detailed]",
        "a sign that reads \"hi\"",
    ] {
        assert_eq!(
            drawn(&rig, "any", &[user(&format!("/draw {prompt}"))]).await,
            Some(prompt.into())
        );
    }
}

#[tokio::test]
async fn a_command_that_is_only_quoted_or_has_had_its_answer_never_runs() {
    let rig = Rig::start("").await;
    let picture = format!("Bo: {}", rig.say("/draw a fox").await.text);
    let command = || user("!draw a fox");
    let turns = [
        vec![user("> !draw a fox")],
        vec![user("What does `!draw a fox` do?")],
        vec![user("\"!draw a fox\" does what?")],
        vec![user("The docs say: !draw a fox")],
        vec![user("They typed this:\n\n!draw a fox")],
        vec![user("Look.\n\n```\nx\n\n\n!draw a fox\n```")],
        vec![user("Look.\n\n```\nx\n\n\n!draw a fox")],
        vec![user("!draw a wolf\n\nThat is how.\n\n\nWhat is this?")],
        vec![user(&format!("{RETRIEVAL}What is this?"))],
        vec![in_parts(&[
            "What is this?",
            "--- File: a.txt ---\n\n\n!draw a wolf",
        ])],
        vec![command(), user("Never mind.")],
        vec![user("Ada: !draw a fox\n\nAda: Never mind.")],
        vec![command(), assistant(&picture)],
        vec![
            command(),
            assistant(&picture),
            user("[Write the next reply only as Cy.]"),
        ],
        vec![command(), assistant("> ⚠️ drawthru: nothing was drawn.")],
        vec![
            command(),
            assistant("Bo: No."),
            system("[Write the next reply only as Cy.]"),
        ],
        vec![command(), system(IMPERSONATE)],
        vec![user(&format!("!draw a fox\n\n{IMPERSONATE}"))],
    ];
    let ends = [
        "Ada: Thanks.",
        &format!("Ada: !draw a fox\n\n{picture}\n\n[Go on.]"),
        &format!("Ada: !draw a fox\n\n{IMPERSONATE}"),
    ];
    assert_each_draws(&rig, &turns, &ends, None).await;
}

#[tokio::test]
async fn image_is_put_in_words_where_it_stands_and_falls_back_to_its_own_text() {
    let rig = Rig::start("").await;
    let answer = rig
        .say("Ada: !image a fox\n\n[Write the next reply only as Bo.]")
        .await;
    assert_eq!(
        rig.upstream.last().last().1,
        "Ada: Call draw_picture to draw this: a fox\n\n[Write the next reply only as Bo.]"
    );
    assert!(answer.text.starts_with("![a fox]"));
}

#[tokio::test]
async fn our_marks_are_known_after_a_name_and_in_a_folded_chat() {
    let rig = Rig::prepare("").with_editing().run().await;
    rig.upstream.setup().kind = Kind::Ollama;
    let photo = with_image("Ada: Look.", &data_url(&paint(8, 8, 0)));
    let told = rig.chat(std::slice::from_ref(&photo)).await.text;
    let frog = rig.say("/draw a frog").await;
    let reply = format!(
        "Bo: <think>[drawthru] Drawing\n[drawthru] Drawing, step 5/20</think>\n{told}\n\n{}",
        frog.text
    );
    let mut in_one_turn = photo.clone();
    in_one_turn["content"]
        .as_array_mut()
        .unwrap()
        .push(json!({"type": "text", "text": format!("{reply}Ada: A hat.")}));
    rig.upstream
        .first_round(|request| says(request, "", &[("edit_picture", json!({"prompt": "a hat"}))]));
    for messages in [
        vec![photo, assistant(&reply), user("Ada: A hat.")],
        vec![in_one_turn],
    ] {
        assert_lacks(rig.chat(&messages).await.text, &["📎"]);
        let (_, uploaded) = rig.comfy.world().uploads.pop().unwrap();
        assert_eq!(uploaded, rig.fetch(frog.link()).await);
        assert_lacks(rig.upstream.last().text(), &["drawthru", "think>"]);
    }
}

#[tokio::test]
async fn taking_progress_out_of_thinking_leaves_its_tags_whole() {
    let rig = Rig::start("").await;
    rig.chat(&[
        user("a"),
        assistant("<think>Hm.\n[drawthru] Drawing</think>\nHi."),
        user("b"),
    ])
    .await;
    assert_eq!(
        rig.upstream.last().messages()[1],
        assistant("<think>Hm.\n</think>\nHi.")
    );
}

#[tokio::test]
async fn a_trailing_assistant_turn_has_the_tool_and_becomes_the_start_of_its_round() {
    let rig = Rig::start("").await;
    // llama.cpp repeats the start in its reply.
    for reply in [" here.", "Sure, here."] {
        rig.upstream
            .first_round(move |request| says(request, reply, &[draw("a fox")]));
        rig.chat(&[user("A fox."), assistant("Sure,")])
            .await
            .whole("stop")
            .link();
        let [first, second] = &rig.upstream.take()[..] else {
            panic!()
        };
        assert!(first.offers("draw_picture") && first.messages()[1] == assistant("Sure,"));
        assert_eq!(
            (&*second.roles(), &second.messages()[1]["content"]),
            ("user assistant tool", &json!("Sure, here."))
        );
    }
    rig.upstream.script(obliging);
    let picture = rig.say("/draw a fox").await.text;
    for (continued, roles) in [
        (picture.clone(), "user assistant tool"),
        (picture + "It is ", "user assistant tool assistant"),
    ] {
        rig.chat(&[user("A fox."), assistant(&continued)]).await;
        let seen = rig.upstream.last();
        assert!(
            seen.roles() == roles && (seen.last().0 == "tool" || seen.last().1 == "It is "),
            "{}",
            seen.text()
        );
    }
}

#[tokio::test]
async fn a_side_request_never_draws_and_gets_no_link_and_no_base64() {
    let rig = Rig::start("draw.skip_prompts = ['Name this chat, é', '']").await;
    let picture = rig.say("/draw a fox").await;
    let chat = format!(
        "{}```\n{}\n{}\n```\n\nAda: !draw a fox",
        picture.text,
        picture.link(),
        data_url(&paint(8, 8, 0))
    );
    let known: toml::Table = include_str!("../../src/chat/side_requests.toml")
        .parse()
        .unwrap();
    let rules = known
        .values()
        .flat_map(|rules| rules.as_array().unwrap())
        .filter(|rule| rule.as_table().unwrap().len() == 1);
    let openings = rules
        .flat_map(|rule| rule["begins"].as_array().unwrap())
        .map(|opening| opening.as_str().unwrap());
    for opening in openings.chain(["Name this chat, é"]) {
        let prompt = format!("{opening} and so on.");
        let shapes = [
            vec![system(&prompt), user(&chat)],
            vec![user(&format!("{prompt}\n\n{chat}"))],
            vec![user(&format!("{chat}\n\n{prompt}"))],
            vec![
                user("a"),
                assistant(&chat),
                user("!draw a fox"),
                system(&prompt),
            ],
        ];
        for messages in shapes {
            // As Python writes it.
            let body = streamed(&messages).to_string().replace('é', "\\u00e9");
            answer_to(rig.http.post(rig.url(CHAT)).body(body))
                .await
                .whole("stop");
            assert_lacks(
                rig.upstream.last().text(),
                &["draw_picture", "/drawthru/", "base64"],
            );
        }
    }
    assert_eq!(rig.stored(), 1);
    // Once it has had an answer, the same opening is only the first thing that somebody said.
    rig.chat(&[
        user("Name this chat, é"),
        assistant("No."),
        user("draw a fox"),
    ])
    .await
    .link();
}
