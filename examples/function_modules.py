"""Models as plain functions: a regularised classifier and a variational autoencoder, on handwritten digits.

    python examples/function_modules.py

It prints these lines, and then six digits that it has made up, drawn in characters:

    classifier: test accuracy 0.9861
    VAE: test negative ELBO 23.82 nats; new digits:
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from jax.nn import relu
from sklearn import datasets

import jaxloop as jl
from jaxloop.nn import Dense, L2Regularized, Sequential, parametrized, random_key

STEPS = flags.DEFINE_integer("steps", 3000, "Updates for each model.", lower_bound=1)
LATENTS = 8

classifier = Sequential(Dense(128), relu, Dense(10))
encoder = Sequential(Dense(128), relu, Dense(2 * LATENTS))
decoder = Sequential(Dense(128), relu, Dense(64))


@parametrized
def cross_entropy(images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(classifier(images), labels).mean()


@parametrized
def negative_elbo(images, labels):
    mean, log_variance = jnp.split(encoder(images), 2, axis=-1)
    noise = jax.random.normal(random_key(), mean.shape)
    latents = mean + jnp.exp(log_variance / 2) * noise
    divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=-1) / 2
    reconstruction_loss = optax.sigmoid_binary_cross_entropy(decoder(latents), images).sum(axis=-1)
    return divergence + reconstruction_loss


def fit(loss, train_set):
    """Returns the trained weights. The module is itself the loss, so the step needs no `loss_fn`."""
    step = jl.Step(jax.random.key(0), model=loss, optimizer=optax.adam(3e-3), train=True)
    state = step.initialize_model(train_set)
    loader = jl.data.ArrayLoader(train_set, batch_size=64, shuffle=True, repeat=True, drop_remainder=True)
    train_loop = jl.TrainLoop(step)
    state, _ = train_loop(state, loader, num_steps=STEPS.value)
    return state.params


def print_digits(images):
    """Prints images of 8 by 8 pixels side by side, in four shades."""
    shades = np.array(list(" .+#"))
    levels = np.minimum((4 * np.asarray(images)).astype(int), 3)
    characters = shades[levels].reshape(-1, 8, 8)
    for y in range(8):
        print("  ".join("".join(image[y]) for image in characters))


def main(_):
    images, labels = datasets.load_digits(return_X_y=True)
    key = jax.random.key(1)
    digits = (images.astype("float32") / 16, labels)
    train_set, (test_images, test_labels) = jl.data.random_split(key, digits, sizes=[0.8, 0.2])

    regularised = L2Regularized(cross_entropy, scale=1e-4, where="kernel")
    params = fit(regularised, train_set)
    logits = classifier.apply_from({regularised: params}, test_images)  # It finds its weights among the loss's.
    accuracy = (logits.argmax(-1) == test_labels).mean()
    print(f"classifier: test accuracy {accuracy:.4f}")

    params = fit(negative_elbo, train_set)
    loss = negative_elbo.apply(params, test_images, test_labels, key=key).mean()
    print(f"VAE: test negative ELBO {loss:.2f} nats; new digits:")
    latents = jax.random.normal(key, shape=(6, LATENTS))
    logits = decoder.apply_from({negative_elbo: params}, latents)
    print_digits(jax.nn.sigmoid(logits))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
