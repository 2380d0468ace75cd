from configparser import ConfigParser

from setuptools import setup

parser = ConfigParser()
parser.read("settings.ini")
settings = parser["DEFAULT"]
setup(install_requires=settings["requirements"].split(), extras_require={"dev": settings["dev_requirements"].split()})
