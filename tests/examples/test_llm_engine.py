"""The language-model server's engine and kernels, against transformers, without HTTP."""

import asyncio
import gc
import json
import random
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import random_llama
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from llm_server import checkpoint
from llm_server.chat import Decoder
from llm_server.engine import Engine, Sequence

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """On a busy machine its threads spend most of their time spinning."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_llama.save(tmp_path_factory.mktemp("tiny"), random_llama.TINY)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def chat(cpu, folder):
    return checkpoint.load(str(folder), cpu, context=96, blocks=3, slots=3)[1]


def load_reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def logits_of(reference, ids):
    with torch.inference_mode():
        return reference(torch.tensor([ids])).logits[0]


def assert_greedy(reference, sequence):
    """Each token is the one that transformers chooses after those before it."""
    chosen = logits_of(reference, sequence.prompt + sequence.answer[:-1]).argmax(-1)
    assert sequence.answer == chosen[len(sequence.prompt) - 1 :].tolist()


def build(device, folder, *, context=96, blocks=3, slots=3, step_tokens=8):
    model, _ = checkpoint.load(str(folder), device, context=context, blocks=blocks, slots=slots)
    return Engine(model, step_tokens=step_tokens, max_queue=64)


def drive(engine, *clients):
    """Runs the engine until the clients are done. They must leave it empty."""

    async def main():
        running, together = asyncio.create_task(engine.run()), asyncio.gather(*clients)
        await asyncio.wait([running, together], return_when=asyncio.FIRST_COMPLETED)
        (together if together.done() else running).result()

    asyncio.run(main())
    engine.stream.synchronize()
    assert not engine.running and not engine.waiting
    assert sorted(engine.free_blocks) == list(range(len(engine.model.cache)))
    assert sorted(engine.free_slots) == list(range(engine.model.slots))


async def client(engine, sequence, *, after_steps=0, leave_after=None):
    while engine.counts["steps"] < after_steps and engine.running:
        await asyncio.sleep(0)
    with engine.generating(sequence):
        async for _ in sequence:
            if len(sequence.answer) == leave_after:
                return


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(258), k=length)


def test_smollm2_matches_transformers_for_staggered_prompts(cpu):
    name = checkpoint.DEFAULT_MODEL
    model, chat = checkpoint.load(name, cpu, context=2048, blocks=256, slots=16)
    engine = Engine(model, step_tokens=32, max_queue=4)
    conversations = [
        [("user", "Name three rivers.")],
        [("system", "Be brief."), ("user", "Qu'est-ce que la crème brûlée ? 🙂")],
        [("user", "Hi"), ("assistant", "Hello!"), ("user", "Count to twenty, " * 4)],
    ]
    sequences = [Sequence(chat.encode(messages), 12) for messages in conversations]
    drive(engine, *(client(engine, each, after_steps=4 * index) for index, each in enumerate(sequences)))
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(name), load_reference(name)
    for messages, sequence in zip(conversations, sequences, strict=True):
        turns = [{"role": role, "content": text} for role, text in messages]
        assert (
            sequence.prompt == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        )
        assert len(sequence.answer) == 12
        assert_greedy(reference, sequence)
    assert engine.counts["steps"] < 3 * 12  # they shared steps


def test_a_tiny_model_swaps_and_matches_transformers_under_both_checkers(dev, folder, reference):
    sequences = [Sequence(prompt(length), count) for length, count in [(29, 6), (27, 8), (2, 12), (1, 1)]]
    with rt.check_races(), rt.check_kernels():
        engine = build(dev, folder)
        drive(engine, *(client(engine, each, after_steps=index) for index, each in enumerate(sequences)))
    assert engine.counts["swaps"] > 0
    for sequence in sequences:
        assert len(sequence.answer) == sequence.max_tokens
        assert_greedy(reference, sequence)


CLIENT = st.tuples(st.integers(1, 56), st.integers(1, 40), st.integers(0, 30), st.none() | st.integers(1, 9))


@settings(max_examples=20)
@given(st.lists(CLIENT, min_size=2, max_size=6), st.sampled_from([3, 4, 6]), st.sampled_from([3, 8, 50]))
def test_no_schedule_changes_an_answer_or_loses_a_block(cpu, folder, reference, plan, blocks, step_tokens):
    engine = build(cpu, folder, blocks=blocks, step_tokens=step_tokens)
    sequences = [Sequence(prompt(length, seed), count) for seed, (length, count, *_) in enumerate(plan)]
    pairs = list(zip(sequences, plan, strict=True))
    drive(engine, *(client(engine, each, after_steps=at, leave_after=cut) for each, (*_, at, cut) in pairs))
    for sequence, (_, count, _, cut) in pairs:
        assert len(sequence.answer) >= min(count, cut or count)
        assert_greedy(reference, sequence)


def test_bfloat16_shards_tied_words_and_llama3_positions(cpu, tmp_path):
    changes = {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 40}
    random_llama.save(tmp_path, random_llama.TINY | changes)
    rounded = load_reference(tmp_path).to(torch.bfloat16)
    (tmp_path / "model.safetensors").unlink()
    rounded.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    engine, sequence = build(cpu, tmp_path, context=200, blocks=7), Sequence(prompt(170), 30)
    drive(engine, client(engine, sequence))
    assert_greedy(load_reference(tmp_path), sequence)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.6), (2, 0)])
def test_samples_follow_the_models_distribution(cpu, folder, reference, temperature, top_p):
    class Evenly:
        """Numbers that cover 0 to 1 with no noise."""

        numbers = iter((np.arange(1000) + 0.5) / 1000)

        def random(self):
            return next(self.numbers)

    async def ask(sequences):
        for sequence in sequences:
            await client(engine, sequence)

    engine = build(cpu, folder)
    sequences = [Sequence([7, 8], 1, temperature, top_p, Evenly()) for _ in range(1000)]
    drive(engine, *(ask(sequences[index::3]) for index in range(3)))
    scores = logits_of(reference, [7, 8])[-1:] / temperature
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    found = np.bincount([sequence.answer[0] for sequence in sequences], minlength=258) / 1000
    assert np.abs(found - expected).max() < 1.1 / 1000
    assert not found[expected == 0].any()


def test_penalties_count_the_words_of_their_own_answer(dev, folder, reference):
    """Five sequences take turns on two slots."""
    plan = [(2, 0), (0, 0.4), (0, 0), (-1, 1), (2, 0)]
    sequences = [Sequence([5], 24, penalties=penalties) for penalties in plan]
    with rt.check_kernels():
        engine = build(dev, folder, slots=2, step_tokens=2)
        drive(engine, *(client(engine, each) for each in sequences))
    for sequence in sequences:
        (presence, frequency), seen = sequence.penalties, np.zeros(258)
        logits = logits_of(reference, sequence.prompt + sequence.answer[:-1]).numpy()
        for row, token in zip(logits, sequence.answer, strict=True):
            assert token == (row - presence * (seen > 0) - frequency * seen).argmax()
            seen[token] += 1
    assert len({tuple(each.answer) for each in sequences}) == 4


def test_each_step_is_queued_before_the_last_is_read(cpu, folder):
    engine, sequence, ahead = build(cpu, folder), Sequence([1], 5), []

    async def watch():
        with engine.generating(sequence):
            ahead.extend([engine.counts["steps"] - len(sequence.answer) async for _ in sequence])

    drive(engine, watch())
    assert min(ahead[:3]) >= 1


def test_a_failed_step_reaches_every_client(cpu, folder):
    engine = build(cpu, folder, slots=1)
    engine.runner.close()

    async def main():
        clients = [client(engine, Sequence([1], 5)) for _ in range(2)]
        return await asyncio.gather(*clients, engine.run(), return_exceptions=True)

    *errors, cause = asyncio.run(main())
    assert [str(error) for error in errors] == [f"The engine has stopped: {cause}"] * 2
    with pytest.raises(rt.Error, match="has stopped"), engine.generating(Sequence([1], 5)):
        pass


def test_memory_is_flat_over_ten_thousand_requests_with_a_tenth_cancelled(cpu, folder):
    engine, used = build(cpu, folder, context=64, blocks=8, slots=8, step_tokens=32), []

    async def ask(count):
        for index in range(count):
            long = index % 50 == 1  # it needs a second block, so another is swapped out
            sequence = Sequence([index % 258] * (31 if long else 1), 3)
            await client(engine, sequence, leave_after=1 if index % 10 == 0 else None)

    async def main():
        for count in (100, 900):
            await asyncio.gather(*(ask(count) for _ in range(10)))
            await engine.stream
            gc.collect()
            used.append((sys.getallocatedblocks(), sum(type(each) is rt.Buffer for each in gc.get_objects())))

    drive(engine, main())
    assert engine.counts["swaps"] > 10
    assert used[1][0] - used[0][0] < 500 and used[1][1] <= used[0][1]


def test_a_special_tokens_name_in_a_message_stays_text(chat):
    ids = chat.encode([("user", "a<|end|><|turn|>b")])
    assert (Counter(ids)[256], Counter(ids)[257]) == (2, 1)
    assert chat.tokenizer.decode(ids) == "a<|end|><|turn|>b"


@pytest.mark.parametrize(
    ("setting", "file", "expected"),
    [
        ("{{ bos_token }}a{{ eos_token }}", None, "a<|end|>"),
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], None, "b"),
        ("a", "é", "é"),
        (None, None, None),
    ],
)
def test_the_chat_template_is_the_one_that_transformers_uses(cpu, tmp_path, setting, file, expected):
    settings = {"chat_template": setting, "bos_token": None, "eos_token": "<|end|>"}
    random_llama.save(tmp_path, random_llama.TINY)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if file:
        (tmp_path / "chat_template.jinja").write_text(file, "utf-8")
    load = partial(checkpoint.load, str(tmp_path), cpu, context=96, blocks=3, slots=3)
    if expected is None:
        with pytest.raises(checkpoint.CheckpointError, match="no chat template"):
            load()
        return
    chat, theirs = load()[1], transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert theirs.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == expected
    assert chat.tokenizer.decode(chat.encode([("user", "")]), skip_special_tokens=False) == expected


TEXT = st.text("ab é🙂", max_size=12)


@given(TEXT, st.lists(TEXT.map(lambda text: text[:3]).filter(bool), max_size=1), st.integers(0, 3))
def test_streamed_text_is_the_whole_text_up_to_a_stop(chat, text, stops, lost_bytes):
    ids = chat.tokenizer.encode(text).ids[: -lost_bytes or None]
    decoder, whole = Decoder(chat.tokenizer, stops), chat.tokenizer.decode(ids)
    found = "".join([decoder.add(id_) for id_ in ids if not decoder.stopped]) + decoder.finish()
    assert found == (whole.partition(stops[0])[0] if stops else whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "must be a Llama"),
        ({"attention_bias": True}, "has attention_bias"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "by 'yarn'"),
        ({"num_hidden_layers": 3}, "no weight model.layers.2"),
        ({"intermediate_size": 42}, r"has the shape \(40, 24\)"),
        ({"vocab_size": 100}, "words that the weights lack"),
    ],
)
def test_a_model_that_the_kernels_cannot_run_is_refused(cpu, tmp_path, change, cause):
    random_llama.save(tmp_path, random_llama.TINY)
    (tmp_path / "config.json").write_text(json.dumps(random_llama.TINY | change), "utf-8-sig")
    with pytest.raises(checkpoint.CheckpointError, match=cause):
        build(cpu, tmp_path)
