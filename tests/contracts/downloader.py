"""Someone with torch and transformers, but neither linconvert nor triton. Arguments: a folder to write to, models."""

import sys
from pathlib import Path

sys.modules.update(linconvert=None, triton=None)

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, pipeline  # noqa: E402

out, names = Path(sys.argv[1]), sys.argv[2:]
ids = torch.load(out / "ids.pt")
chats = [pipeline("text-generation", name, trust_remote_code=True, dtype="auto", device="cpu") for name in names]

results = []
for number, chat in enumerate(chats):
    reply = chat([{"role": "user", "content": "Who are you?"}], max_new_tokens=6, do_sample=False, return_tensors=True)
    chat.model.save_pretrained(out / f"saved-{number}")
    saved = AutoModelForCausalLM.from_pretrained(out / f"saved-{number}", trust_remote_code=True, dtype="auto")
    with torch.no_grad():
        logits = [model(ids).logits for model in (chat.model, saved)]
    results.append({"reply": reply[0]["generated_token_ids"], "logits": logits})
torch.save(results, out / "results.pt")
