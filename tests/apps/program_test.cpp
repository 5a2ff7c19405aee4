#include <algorithm>

#include "halfstep/tests/apps/workplace.h"

namespace test {

TEST_CASE("train, eval and predict agree on a folder of photos", "[program]") {
  const Workplace place;
  const Finished training = place.run(
      "resnet18 train --data photos --valid photos --steps 40 --eval-every 40 --batch 12 --freeze layer4 --lr 0.002 "
      "--precision fp16 --init-scale 1024 --json");
  const Json trained = training.json();
  CHECK(trained["accuracy"] == 1);
  CHECK(trained["examples"] == 12);
  CHECK(trained["steps"] == 40);
  CHECK(trained["skipped_steps"] == 0);
  CHECK(trained["loss_scale"] == 1024);
  CHECK(trained["promoted"].empty());
  check_contains(training.errors, {"step 1/40", "loss", "scale 1024", "skipped 0", "images/s", "left"});
  CHECK(std::ranges::count(read_file(place.folder / "runs/resnet18-1/metrics.jsonl"), '\n') == 41);

  CHECK(place.run("resnet18 eval --weights runs/resnet18-1 --data photos --precision fp16 --batch 12 --json")
            .json()["loss"] == trained["loss"]);
  // With a class missing, the other is still known by its name.
  fs::create_directories(place.folder / "some");
  fs::copy(place.folder / "photos/red", place.folder / "some/red");
  CHECK(place.run("resnet18 eval --weights runs/resnet18-1/model.safetensors --data some --json").json()["accuracy"] ==
        1);
  fs::rename(place.folder / "some/red", place.folder / "some/green");
  place.check_refused("resnet18 eval --weights runs/resnet18-1 --data some", 1, {"'green'", "the model does not"});
  place.check_refused("resnet18 eval --weights runs/resnet18-1 --data fashion-mnist-sample", 1,
                      {"label 9", "2 classes"});

  const Json top =
      place.run("resnet18 predict --weights runs/resnet18-1 photos/red/0.png --json").json().at(0).at("top");
  CHECK(top[0]["label"] == "red");
  CHECK(top[0]["index"] == 1);
  check_close(top[0]["probability"].get<double>() + top[1]["probability"].get<double>(), 1);
  check_contains(place.run("resnet18 predict --weights runs/resnet18-1 photos/red/0.png").output,
                 {"%  red", "blue\\x1b[2J"});

  const std::string weights = read_file(place.folder / "runs/resnet18-1/model.safetensors");
  place.check_refused("resnet18 train --data photos --out runs/resnet18-1", 1, {"not empty", "--out"});
  CHECK((read_file(place.folder / "runs/resnet18-1/model.safetensors") == weights));
  write_file(place.folder / "cut.safetensors", weights.substr(0, 100000));
  place.check_refused("resnet18 eval --weights cut.safetensors", 1, {"cut.safetensors", "cut short"});
  write_file(place.folder / "runs/resnet18-1/config.json", R"({"halfstep_format": 3})");
  place.check_refused("resnet18 eval --weights runs/resnet18-1", 1, {"config.json", "format 3"});
}

TEST_CASE("a short last window makes a step, a tenth is held out, and --recompute changes no bit", "[program]") {
  const Workplace place;
  const std::string command =
      "resnet18 train --data photos --device cpu --epochs 1 --batch 4 --accumulate 2 --optimizer adahessian "
      "--precision bf16 "
      "--no-decay *bn* --freeze layer4 --keep-fp32 fc --clip 1 --json --out ";
  const Json result = place.run(command + "plain").json();
  CHECK(result["steps"] == 2);
  CHECK(result["skipped_steps"] == 0);
  CHECK(result["examples"] == 2);
  CHECK(place.run(command + "again --recompute").json()["loss"] == result["loss"]);
  const hs::StateDict weights = hs::load(place.folder / "plain/model.safetensors");
  check_identical(hs::load(place.folder / "again/model.safetensors"), weights);
  CHECK(weights.at("bn1.num_batches_tracked").item() == 3);
  CHECK(weights.at("layer4.0.bn1.num_batches_tracked").item() == 0);
  check_contains(read_file(place.folder / "plain/metrics.jsonl"), {"hessian_trace"});
}

TEST_CASE("an unreadable image is named, skipped and counted, and many stop the run", "[program]") {
  const Workplace place;
  const std::string command = "resnet18 train --data photos --steps 1 --image-size 8 --freeze layer* --json";
  const Json clean = place.run(command).json();
  write_file(place.folder / "photos/red/00.jpg", "");
  write_file(place.folder / "photos/red/IMG_1.HEIC", "ftypheic");
  const Finished skipping = place.run(command);
  check_contains(skipping.errors, {"photos/red/00.jpg", "IMG_1.HEIC", "skipped: 2 of 14"});
  CHECK(skipping.json()["loss"] == clean["loss"]);
  CHECK(
      place.run("resnet18 predict --weights runs/resnet18-1 --json photos/red/00.jpg photos/red/0.png").json().size() ==
      1);
  place.check_refused("resnet18 predict --weights runs/resnet18-1 photos/red/00.jpg", 1, {"00.jpg"});
  for (int i = 0; i < 4; ++i) write_file(place.folder / ("photos/red/" + std::to_string(i) + ".png"), "junk");
  place.check_refused(command, 1, {"6 of 14 images", "too many", "0.png"});
}

TEST_CASE("timm's weights bring their preprocessing, and get a new head for other classes", "[program]") {
  const Workplace place;
  const hs::StateDict start = hs::nn::ResNet18({.classes = 5}).state_dict();
  write_file(place.folder / "timm/config.json",
             R"({"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 32, 32],
      "interpolation": "bicubic", "crop_pct": 0.8, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.2, 0.2]}})");
  hs::save(place.folder / "timm/model.safetensors", start);
  // The last batch has one image, which batch norm cannot take statistics of.
  place
      .run(
          "resnet18 train --data photos --weights timm --epochs 1 --batch 9 --freeze conv1 --freeze layer[123] --out "
          "run --json")
      .json();
  const Json config = Json::parse(read_file(place.folder / "run/config.json"));
  CHECK((config["image_size"] == 32 && config["crop_pct"] == 0.8 && config["interpolation"] == "bicubic" &&
         config["mean"][2] == 0.3));
  const hs::StateDict tuned = hs::load(place.folder / "run/model.safetensors");
  CHECK(tuned.at("fc.weight").size(0) == 2);
  CHECK(relative_error({tuned.at("layer3.1.conv2.weight")}, {start.at("layer3.1.conv2.weight")}) == 0);
  CHECK(relative_error({tuned.at("layer4.1.conv2.weight")}, {start.at("layer4.1.conv2.weight")}) > 0);
}

TEST_CASE("bad usage exits with 2, and bad data with 1, leaving no folder", "[program]") {
  const Workplace place;
  place.check_refused("resnet18 train --precision fp8", 2, {"--precision", "fp8"});
  place.check_refused("resnet18 train --batch 0", 2, {"--batch"});
  place.check_refused("resnet18 train --lr nan", 2, {"--lr"});
  place.check_refused("resnet18 train --device gpu", 2, {"--device", "gpu"});
  place.check_refused("resnet18 eval", 2, {"--weights"});
  place.check_refused("resnet18 train --data photos --optimizer adamw --momentum 0.5", 2, {"--momentum", "--beta1"});
  place.check_refused("resnet18 train --data photos --keep-fp32 layer9", 2, {"'layer9' matches no module", "'layer1'"});
  place.check_refused("resnet18 train --device cuda:99", 1, {"cuda:99"});
  place.check_refused("resnet18 train --data nowhere", 1, {"nowhere"});
  place.check_refused("resnet18 train --image-size 16384 --device cpu", 1, {"out of memory"});
  CHECK_FALSE(fs::exists(place.folder / "runs"));
}

TEST_CASE("bench and info print their JSON", "[program]") {
  const Workplace place;
  const Json timed =
      place.run("bench resnet18-32 --batch 2 --steps 2 --warmup 1 --precision fp16 --optimizer adamw --profile").json();
  CHECK(timed["step_ms"] > 0);
  CHECK(timed["peak_mib"] > 100);
  CHECK(timed["loss"] < 3);
  CHECK(timed["first_peak_live_bytes"] == timed["last_peak_live_bytes"]);
  for (const Json& op : timed["profile"]["ops"]) {
    // The 20 convolutions of an image take 555 million multiply-adds.
    if (op["op"] == "conv2d") check_close(op["gflops"].get<double>() * op["ms"].get<double>(), 2 * 2 * 555.4, 1);
  }
  CHECK(timed["profile"]["matmul_gflops"] > 0);
  const Json devices = place.run("info --json").json()["devices"];
  CHECK(devices.size() == hs::Device::all().size());
  CHECK(devices[0]["native_bf16"] == hs::Device::cpu().is_native(hs::bfloat16));
}

}  // namespace test
