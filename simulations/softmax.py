"""What the small studies share: softmax regression on Fashion-MNIST."""

import jax.numpy as jnp
import optax

import fedexec as fx

PARAMS = {"weights": jnp.zeros((784, 10)), "bias": jnp.zeros(10)}


@fx.learning.Model
def classifier(params, model_state, batch, key, *, training):
    images, labels = batch.rows["image"].reshape(-1, 784) / 255 - 0.29, batch.rows["label"].astype(jnp.int32)
    logits = images @ params["weights"] + params["bias"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return fx.learning.Output(losses, metrics={"accuracy": logits.argmax(-1) == labels})
