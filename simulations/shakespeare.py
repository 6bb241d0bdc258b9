"""Trains a small transformer on a play, with one client for each speaker, and prints a sample.

In TEXT, blank lines separate speeches, and each starts with a line `Speaker:`.
"""

import io
import re
from pathlib import Path

import click
import jax
import jax.numpy as jnp
import numpy as np
import optax
import sentencepiece

import fedexec as fx

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2


def read_speeches(path):
    """The speaker and the text of each speech that has any."""
    blocks = [block.strip().partition("\n") for block in re.split(r"\n\s*\n", path.read_text("utf-8-sig"))]
    speeches = [(head.strip()[:-1], " ".join(text.split())) for head, _, text in blocks if head.strip().endswith(":")]
    speeches = [speech for speech in speeches if speech[1]]
    if len(speeches) < 100:
        raise click.ClickException(f"{path} has {len(speeches)} speeches that start with `Speaker:`. It needs 100.")
    return speeches


def trained_tokenizer(texts, pieces):
    """For a study only: it sees all the text in one place. A deployment would use a public model."""
    model = io.BytesIO()
    options = {"vocab_size": pieces, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
    return fx.data.SentencePiece(model.getvalue())


def initial_weights(pieces, random):
    def dense(*shape):
        return random.normal(0, shape[0] ** -0.5, shape).astype("f4")

    layers = [
        {"qkv": dense(WIDTH, 3 * WIDTH), "out": dense(WIDTH, WIDTH) / 4}
        | {"up": dense(WIDTH, 4 * WIDTH), "down": dense(4 * WIDTH, WIDTH) / 4}
        for _ in range(LAYERS)
    ]
    return {
        "tokens": dense(WIDTH, pieces).T,
        "places": dense(WIDTH, CONTEXT).T,
        "layers": layers,
        "bias": np.zeros(pieces, "f4"),
    }


def next_token_logits(weights, tokens):
    x = weights["tokens"][tokens] * 4 + weights["places"]
    for layer in weights["layers"]:
        q, k, v = jnp.split((jax.nn.standardize(x) @ layer["qkv"]).reshape(len(x), CONTEXT, 3 * HEADS, -1), 3, 2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
        x += jax.nn.relu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(x) @ weights["tokens"].T / 2 + weights["bias"]


def per_token(logits, rows):
    """The mean loss of each window's real targets, which weighs as much as their number."""
    counted = rows["mask"][:, 1:]
    losses = jnp.where(counted, optax.softmax_cross_entropy_with_integer_labels(logits, rows["tokens"][:, 1:]), 0)
    return fx.learning.Output(losses.sum(1) / jnp.maximum(counted.sum(1), 1), weight=counted.sum(1))


def language_model(logits_of):
    return fx.learning.Model(
        lambda weights, state, batch, key, training: per_token(
            logits_of(weights, batch.rows["tokens"][:, :-1]), batch.rows
        ),
        derive=lambda means: {"perplexity": jnp.exp(means["loss"])},
    )


def unigram_perplexity(train, test, pieces):
    """Of federated token counts, each plus one."""

    def targets(row):
        return jnp.where(row["mask"], row["tokens"], -1)[1:]

    counts = fx.analytics.histogram(train.all(), pieces, (-0.5, pieces - 0.5), of=targets).sum(0)
    model = language_model(lambda logits, tokens: jnp.broadcast_to(logits, (*tokens.shape, pieces)))
    return fx.learning.evaluate(model, jnp.log1p(counts), test.all())["perplexity"]


def sample(weights, tokenizer, random, length=80):
    tokens, logits_of = [tokenizer.eos_id, tokenizer.bos_id], jax.jit(next_token_logits)
    while len(tokens) < length:
        recent = tokens[-CONTEXT:]
        logits = np.asarray(logits_of(weights, np.pad(recent, (0, CONTEXT - len(recent)))[None]))[0, len(recent) - 1]
        tokens.append(int(np.argmax(logits / 0.8 + random.gumbel(size=len(logits)))))
    return tokenizer.detokenize([tokens])[0]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tokenizer", "model", type=Path, help="A SentencePiece model.  [default: one trained on TEXT]")
@click.option("--rounds", type=click.IntRange(min=1), default=200)
@click.option("--clients-per-round", type=click.IntRange(min=1), default=10)
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(text, model, rounds, clients_per_round, seed):
    random, speeches = np.random.default_rng(seed), read_speeches(text)
    is_held_out = random.random(len(speeches)) < 0.1
    parts = [[speech for speech, held in zip(speeches, is_held_out, strict=True) if held == want] for want in (0, 1)]
    try:
        tokenizer = fx.data.SentencePiece(model) if model else trained_tokenizer([line for _, line in parts[0]], 1000)
        train, test = (
            tokenizer.tokenize(lines, add_bos=True, add_eos=True).windows(speakers, CONTEXT + 1, overlap=1)
            for speakers, lines in (zip(*part, strict=True) for part in parts)
        )
        click.echo(f"{len(train)} speakers, {train.row_counts.sum():,} training windows, {tokenizer.vocab_size} pieces")
        transformer, server = language_model(next_token_logits), optax.adam(optax.cosine_decay_schedule(0.01, rounds))
        algorithm = fx.learning.fed_avg(transformer, optax.sgd(0.3), server, batch_size=8, max_steps=4)
        state = algorithm.init(initial_weights(tokenizer.vocab_size, random), seed=seed)
        state, _ = fx.learning.train(algorithm, state, train, rounds, min(clients_per_round, len(train)), seed=seed)
    except fx.Error as error:
        raise click.ClickException(str(error)) from error
    perplexity = fx.learning.evaluate(transformer, state, test.all())["perplexity"]
    click.echo(
        f"held-out perplexity: {perplexity:.1f} (unigram: {unigram_perplexity(train, test, tokenizer.vocab_size):.1f})"
    )
    click.echo(f"sample: {sample(state.params, tokenizer, random)}")


if __name__ == "__main__":
    main()
