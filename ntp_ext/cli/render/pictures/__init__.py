"""The commands' pictures. Import this only to draw, as matplotlib is slow to load."""

from ntp_ext.cli.render.pictures.canvas import data_url, save
from ntp_ext.cli.render.pictures.goodput import goodput_picture
from ntp_ext.cli.render.pictures.plan import plan_picture
from ntp_ext.cli.render.pictures.run import run_picture

__all__ = ["data_url", "goodput_picture", "plan_picture", "run_picture", "save"]
