"""examples/mlp.py, as `make demo` and its users run it."""

import io
import runpy

import numpy as np
import pytest

from project.support import CHECKOUT, python

EXAMPLE = CHECKOUT / "examples/mlp.py"
W0, B0 = np.arange(6.0).reshape(2, 3), np.array([1.0, -20.0, 0.0])
W1, B1 = np.array([[1.0, 0.0], [5.0, 5.0], [0.0, -1.0]]), np.array([0.5, 0.0])
WEIGHTS = {"w0": W0, "b0": B0, "w1": W1, "b1": B1}
ROWS = np.array([[1.0, 2.0], [0.0, 1.0], [3.0, 0.0]])
SCORES = [[7.5, -12.0], [4.5, -5.0], [1.5, -6.0]]


@pytest.fixture(scope="module")
def mlp():
    return runpy.run_path(str(EXAMPLE))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(*arrays, save=np.savez, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.fixture
def scores_of(mlp, tmp_path, monkeypatch):
    def run(weights, inputs, device="cpu", batch=2):
        files = {"weights": tmp_path / "poids é.npz", "inputs": tmp_path / "my rows.npy"}
        files["weights"].write_bytes(weights)
        files["inputs"].write_bytes(inputs)
        options = files | {"output": tmp_path / "scores", "device": device, "batch": batch}
        monkeypatch.setattr("sys.argv", ["mlp", *(f"--{name}={value}" for name, value in options.items())])
        mlp["main"]()
        return np.load(tmp_path / "scores")

    return run


@pytest.fixture(scope="module")
def digits():
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    images, labels = load_digits(return_X_y=True)
    model = MLPClassifier((32, 16), tol=1e-2, learning_rate_init=0.01, random_state=0).fit(
        images / 16, labels
    )
    assert model.score(images / 16, labels) > 0.95
    return model, images / 16


def test_digits_get_scikit_learns_predictions(dev, digits, scores_of):
    model, images = digits
    arrays = {f"w{k}": w for k, w in enumerate(model.coefs_)} | {
        f"b{k}": b for k, b in enumerate(model.intercepts_)
    }
    predictions = scores_of(npz(**arrays), npy(images), dev, batch=64).argmax(axis=1)
    assert len(predictions) == 1797
    assert predictions.tolist() == model.predict(images).tolist()


def test_the_demo_names_its_device(dev):
    output = python(EXAMPLE, RTCORE_DEVICE=dev).stdout
    assert f"{dev} ({dev.attributes.name})" in output
    assert "memcpy" in output and "kernel" in output
    assert "the scores match NumPy's" in output


def test_the_check_notices_a_wrong_score(mlp):
    layers = [mlp["Layer"](W0, B0), mlp["Layer"](W1, B1)]
    assert mlp["agrees_with_numpy"](layers, ROWS, np.array(SCORES))
    assert not mlp["agrees_with_numpy"](layers, ROWS, np.array(SCORES) + np.eye(3, 2) * 1e-3)


USABLE = {
    "plain": (npz(**WEIGHTS), npy(ROWS)),
    "compressed": (npz(save=np.savez_compressed, **WEIGHTS), npz(ROWS)),
    "capitals, from one": (npz(b_2=B1, W_2=W1, W1=W0, b1=B0[None]), npy(ROWS)),
    "other types": (npz(**WEIGHTS | {"w0": W0.astype("float16")}), npy(ROWS.astype("uint8"))),
    "other layouts": (npz(**WEIGHTS | {"w0": np.asfortranarray(W0)}), npy(np.asfortranarray(ROWS, ">f8"))),
    "images": (npz(**WEIGHTS), npy(ROWS.reshape(3, 1, 2))),
}


@pytest.mark.parametrize("case", USABLE)
def test_usual_files_are_read(scores_of, case):
    assert scores_of(*USABLE[case]).tolist() == SCORES


def test_one_row_needs_no_batch_axis(scores_of):
    assert scores_of(npz(**WEIGHTS), npy(ROWS[0])).tolist() == SCORES[:1]


BAD_WEIGHTS = {
    "is not a NumPy file": b"1,2,3\n",
    "damaged or cut short": npz(**WEIGHTS)[:-30],
    "holds one array": npy(W0),
    "has no w0": npz(),
    "has no b1": npz(w0=W0, b0=B0, w1=W1),
    "has no w1": npz(w0=W0, b0=B0, w2=W1, b2=B1),
    "named 'arr_0'": npz(W0, B0),
    "both w0 and W0": npz(w0=W0, W0=W0, b0=B0),
    "Transpose w0": npz(w0=W0.T, b0=B0),
    "takes 2 inputs, but the layer before gives 3": npz(w0=W0, b0=B0, w1=W0, b1=B0),
    r"\(inputs, outputs\), not \(3,\)": npz(w0=B0, b0=B0),
    "holds Python objects": npz(w0=np.array([W0, None], object), b0=B0),
    "overflow float32": npz(w0=W0 * 6e37, b0=B0),
}
BAD_INPUTS = {
    "is not a NumPy file": b"",
    "damaged or cut short": npy(ROWS)[:-1],
    "takes rows of 2 values": npy(ROWS.T),
    "is empty": npy(ROWS[:0]),
    "real numbers, not <U1": npy(np.array(["1", "2"])),
    "real numbers, not complex128": npy(ROWS + 1j),
    r"nan at \[1, 0\]": npy([[0, 0], [np.nan, 0]]),
    r"1e\+300 at \[1\]": npy([0, 1e300]),
    "holds 4 arrays": npz(**WEIGHTS),
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_bad_weights_are_explained(mlp, scores_of, message):
    with pytest.raises(mlp["InputError"], match=message):
        scores_of(BAD_WEIGHTS[message], npy(ROWS))


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_inputs_are_explained(mlp, scores_of, message):
    with pytest.raises(mlp["InputError"], match=message):
        scores_of(npz(**WEIGHTS), BAD_INPUTS[message])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [npy(ROWS), npz(save=np.savez_compressed, w0=W0)], ids=["npy", "npz"])
def test_damage_anywhere_is_explained_or_harmless(mlp, tmp_path, whole):
    path, refused = tmp_path / "damaged", 0
    for place in range(len(whole)):
        for tail in (b"", bytes([whole[place] ^ 0x11]) + whole[place + 1 :]):
            path.write_bytes(whole[:place] + tail)
            try:
                mlp["read"](path)
            except mlp["InputError"]:
                refused += 1
    assert refused > len(whole)


def test_a_refusal_is_one_line(tmp_path):
    result = python(EXAMPLE, "--weights", "absent.npz", cwd=tmp_path, status=1)
    assert result.stderr == "mlp: cannot read absent.npz: No such file or directory\n"
