"""Models as plain functions: a regularised classifier and a variational autoencoder, on handwritten digits.

python examples/function_modules.py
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

net = Sequential(Dense(128), relu, Dense(10))
encoder = Sequential(Dense(128), relu, Dense(2 * LATENTS))
decoder = Sequential(Dense(128), relu, Dense(64))


@parametrized
def cross_entropy(images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(net(images), labels).mean()


@parametrized
def negative_elbo(images, labels):
    mean, log_variance = jnp.split(encoder(images), 2, axis=-1)
    latents = mean + jnp.exp(log_variance / 2) * jax.random.normal(random_key(), mean.shape)
    divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
    return divergence + optax.sigmoid_binary_cross_entropy(decoder(latents), images).sum(-1)


def fit(loss, data):
    step = jl.Step(jax.random.key(0), loss, optax.adam(3e-3), train=True)
    loader = jl.data.ArrayLoader(data, 64, shuffle=True, repeat=True, drop_remainder=True)
    state, _ = jl.TrainLoop(step)(step.initialize_model(data), loader, STEPS.value)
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
    train, test = jl.data.random_split(key, (images.astype("float32") / 16, labels), [0.8, 0.2])
    test_images, test_labels = test

    regularised = L2Regularized(cross_entropy, 1e-4, where="kernel")
    params = fit(regularised, train)
    logits = net.apply_from({regularised: params}, test_images)
    print(f"classifier: test accuracy {(logits.argmax(-1) == test_labels).mean():.4f}")

    params = fit(negative_elbo, train)
    loss = negative_elbo.apply(params, test_images, test_labels, key=key).mean()
    print(f"VAE: test negative ELBO {loss:.2f} nats; new digits:")
    latents = jax.random.normal(key, (6, LATENTS))
    print_digits(jax.nn.sigmoid(decoder.apply_from({negative_elbo: params}, latents)))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
