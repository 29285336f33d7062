"""Models as plain functions: a regularised classifier and a variational autoencoder, on handwritten digits.

python examples/function_modules.py
"""

import jax
import jax.numpy as jnp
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


def main(_):
    images, labels = datasets.load_digits(return_X_y=True)
    key = jax.random.key(1)
    train, test = jl.data.random_split(key, (images.astype("float32") / 16, labels), [0.8, 0.2])

    regularised = L2Regularized(cross_entropy, 1e-4, where="kernel")
    logits = net.apply_from({regularised: fit(regularised, train)}, test[0])
    print(f"classifier: test accuracy {(logits.argmax(-1) == test[1]).mean():.4f}")

    params = fit(negative_elbo, train)
    print(f"VAE: test negative ELBO {negative_elbo.apply(params, *test, key=key).mean():.2f} nats; new digits:")
    pixels = jax.nn.sigmoid(decoder.apply_from({negative_elbo: params}, jax.random.normal(key, (6, LATENTS))))
    for rows in pixels.reshape(6, 8, 8).swapaxes(0, 1).tolist():
        print("  ".join("".join(" .+#"[min(int(4 * pixel), 3)] for pixel in row) for row in rows))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
