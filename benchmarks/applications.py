"""Three programs that were written for onnxruntime, run unchanged on byoc.InferenceSession.

    pip install piper-tts silero-vad faster-whisper huggingface_hub
    python benchmarks/applications.py

Piper speaks a sentence with no noise, and the two voice detectors listen to it. Each runs on both
runtimes, and the results must agree. The voice is en_US-ljspeech-medium, of rhasspy/piper-voices.
"""

import time
import warnings
from unittest import mock

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import byoc

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "The compiler splits a model into regions, and hands each one to a backend."
RATE = 16000
ROUNDS = 3


def piper(_):
    from piper import PiperVoice, SynthesisConfig

    files = [hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")]
    voice, quiet = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak():
        (chunk,) = voice.synthesize(SENTENCE, quiet)
        wave = chunk.audio_float_array
        return np.interp(np.arange(0, len(wave), chunk.sample_rate / RATE), range(len(wave)), wave)

    return speak


def silero(speech):
    import torch
    from silero_vad import load_silero_vad

    model = load_silero_vad(onnx=True)
    return lambda: model.audio_forward(torch.from_numpy(speech), RATE).numpy()


def faster_whisper(speech):
    from faster_whisper.vad import get_vad_model

    model = get_vad_model.__wrapped__()
    return lambda: model(speech.copy())


def timed(run):
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def compare(application, speech, tolerance):
    """Run an application on both runtimes, and return onnxruntime's result."""
    theirs = application(speech)
    with mock.patch.object(onnxruntime, "InferenceSession", byoc.InferenceSession):
        ours = application(speech)
    expected = theirs()
    error = np.abs(ours() - expected).max()
    assert error < tolerance, f"{application.__name__} is off by {error}"
    mine, peer = np.median([(timed(ours), timed(theirs)) for _ in range(ROUNDS)], axis=0)
    print(f"{application.__name__}: {mine:.1f} ms, onnxruntime {peer:.1f} ms, error {error:.0e}")
    return expected


def main():
    warnings.simplefilter("error", byoc.ByocWarning)  # nothing may go back to onnxruntime
    speech = np.pad(compare(piper, None, 1e-2), RATE).astype(np.float32)
    speech = speech[: len(speech) // 512 * 512]
    for detector in (silero, faster_whisper):
        chances = compare(detector, speech, 1e-4)
        assert chances.min() < 0.1 < 0.9 < chances.max(), "it must hear both silence and speech"


if __name__ == "__main__":
    main()
