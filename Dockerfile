FROM python:3.14-slim

# Where to get torch. Empty means PyPI's CUDA build; pytorch.org gives the index for smaller CPU builds.
ARG TORCH_INDEX=""
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision

# Your own plugins, as pip takes them: package names, or folders inside this one such as ./tiny_net.
ARG PLUGINS=""
RUN --mount=type=bind,target=/source,rw cd /source && pip install --no-cache-dir ".[cluster,onnx]" $PLUGINS

RUN useradd --create-home --uid 1000 vision && install -d -o vision /artifacts
USER vision
WORKDIR /home/vision
ENTRYPOINT ["vision-cli"]
CMD ["worker"]
