# The studio's image. From the repository's root:
#   docker build -t studio -f examples/storybook/Dockerfile .
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends fonts-dejavu-core && rm -rf /var/lib/apt/lists/*
COPY examples/storybook/studio/requirements.txt /tmp/
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt
WORKDIR /app
COPY sdk/python/src/hibernal/inside.py hibernal/
COPY examples/storybook/studio/*.py studio/
CMD ["python3", "-m", "studio"]
