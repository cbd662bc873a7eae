"""Drawn images with harmless text, and the checks that OCR's tests share."""

import shutil
import subprocess

import pytest
from PIL import Image, ImageDraw, ImageFont, features

RUSSIAN = ("КОГДА ЧАЙ ГОТОВ", "ЖДУ ДРУЗЕЙ")
ARABIC = ("صباح الخير", "القطة نائمة")


def lettered(*placed, size=(640, 400), height=34, ink="white", paper="steelblue", mode="RGB", font=None):
    """An image with each (position, text) drawn on it."""
    image = Image.new(mode, size, paper)
    for position, text in placed:
        ImageDraw.Draw(image).multiline_text(position, text, ink, font or ImageFont.load_default(height), spacing=8)
    return image


def bold(height):
    """A font that has Cyrillic and Arabic. The test is skipped where there is none."""
    try:
        return ImageFont.truetype("DejaVuSans-Bold.ttf", height)
    except OSError:
        pytest.skip("the DejaVu fonts are not installed")


def foreign(lines, height=36):
    if lines is ARABIC and not features.check("raqm"):
        pytest.skip("Pillow cannot shape Arabic here")
    return lettered(*(((30, 30 + 250 * row), line) for row, line in enumerate(lines)), font=bold(height))


def require_tesseract(*languages):
    program = shutil.which("tesseract")
    installed = subprocess.run([program, "--list-langs"], capture_output=True, text=True).stdout if program else ""
    if missing := set(languages) - set(installed.split()):
        pytest.skip(f"Tesseract's models for {', '.join(sorted(missing))} are not installed")


def plain(text):
    return " ".join(text.lower().split())
