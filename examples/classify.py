"""Prints what a pretrained ResNet-18 sees in a photograph: python classify.py [image]

With no image it takes Chelsea the cat, photographed by Stefan van der Walt (CC0), from
scikit-image. The weights come from the Hugging Face Hub on first use.
"""

import sys

import skimage.data
import timm
import torch
from PIL import Image

device = "cuda" if torch.cuda.is_available() else "cpu"
photo = Image.open(sys.argv[1]) if len(sys.argv) > 1 else Image.fromarray(skimage.data.chelsea())

model = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.no_grad():
    shares = model(preprocess(photo.convert("RGB"))[None].to(device))[0].softmax(0)

labels = timm.data.ImageNetInfo()
for share, index in zip(*shares.topk(5), strict=True):
    print(f"{share:6.1%}  {labels.index_to_description(int(index))}")
