"""The control for DeepStack."""

from dataclasses import replace


def without_tap(family, prompt, tap):
    """A prompt with one image, in whose embedding that tap is zeros. None leaves it whole."""
    if tap is None:
        return prompt
    (media,) = prompt.media
    data = media.data.copy()
    data.reshape(len(data), -1, family.hidden_size)[:, 1 + tap] = 0
    return replace(prompt, media=(replace(media, key=f"without tap {tap}", data=data),))
