"""A plain FastAPI endpoint on a ResNet-18 model file: MODEL PORT."""

import sys

import timm
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

net = timm.create_model("resnet18", num_classes=2).eval()
net.load_state_dict(load_file(sys.argv[1]), strict=False)
prepare = transforms.Compose(
    [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.25] * 3)]
)
app = FastAPI()


@app.post("/predict")
def predict(file: UploadFile) -> dict[str, float]:
    with torch.inference_mode():
        confidence, label = net(prepare(Image.open(file.file).convert("RGB"))[None]).softmax(1)[0].max(0)
    return {"label": int(label), "confidence": float(confidence)}


@app.get("/health")
def health() -> str:
    return "ok"


uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
